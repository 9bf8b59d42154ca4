"""Resolves sampling settings against one model, into the form that the engine's requests take."""

from collections.abc import Callable
from functools import lru_cache, partial

from batchspec.core.sampling import (
    Sampling,
    check_token_ids,
    kernel_settings,
    noise_key,
    structure_of,
    with_defaults,
)
from batchspec.engine.request import Penalties, Request
from batchspec.engine.runtime import Runtime
from batchspec.text.detokenize import StopStrings


class ResolvedSampling:
    """A `Sampling` with the model's defaults filled in. It refuses what the model cannot follow."""

    def __init__(
        self, runtime: Runtime, sampling: Sampling, stops: Callable[[tuple[str, ...]], StopStrings]
    ) -> None:
        sampling = self._sampling = with_defaults(sampling, runtime.generation_config)
        vocab = runtime.target.spec.vocab
        biases = {int(token): bias for token, bias in (sampling.logit_bias or {}).items()}
        check_token_ids(sampling, vocab)
        # Special tokens never reach the text, so a stop string that names one stops on its id.
        special, strings = runtime.detokenizer.special_ids, sampling.stop or ()
        self.stops = stops(tuple(stop for stop in strings if stop not in special))
        self.min_tokens = sampling.min_tokens
        stop_ids = {special[stop] for stop in strings if stop in special}
        stop_ids.update(
            sampling.stop_token_ids or (), () if sampling.ignore_eos else runtime.eos_ids
        )
        self._stop_ids = frozenset(token for token in stop_ids if token < vocab)
        self._settings = kernel_settings(sampling)
        penalties = Penalties(
            repetition=sampling.repetition_penalty or 1.0,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
            min_tokens=sampling.min_tokens,
            biases=tuple(biases.items()),
        )
        self._penalties = None if penalties == Penalties() else penalties
        structure = structure_of(sampling)
        self._grammar_states = runtime.grammars.grammar_states(*structure) if structure else None

    def request(self, prompt: list[int], row_index: int, sample_index: int) -> Request:
        return Request(
            prompt=prompt,
            max_tokens=self._sampling.max_tokens,
            key=noise_key(self._sampling.seed, row_index, sample_index),
            settings=self._settings,
            stop_ids=self._stop_ids,
            penalties=self._penalties,
            grammar=self._grammar_states() if self._grammar_states else None,
        )


def cached_resolver(runtime: Runtime) -> Callable[[Sampling], ResolvedSampling]:
    """Returns a caching `ResolvedSampling` factory.

    Stop strings are cached separately, so rows that differ only in other settings share one
    `StopStrings` and what it has learned about tokens.
    """
    stops = lru_cache(256)(partial(StopStrings, text=runtime.detokenizer))
    return lru_cache(256)(partial(ResolvedSampling, runtime, stops=stops))
