"""Resolves sampling settings against one model, into the form that the engine's requests take."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial

from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import (
    Sampling,
    check_token_ids,
    kernel_settings,
    noise_key,
    structure_of,
    with_defaults,
)
from batchspec.core.work import Reply
from batchspec.engine.request import Penalties, Request
from batchspec.engine.runtime import Runtime
from batchspec.text.detokenize import Detokenizer, StopStrings
from batchspec.text.reasoning import AnswerFinder

log = logging.getLogger(__name__)


class ResolvedSampling:
    """A `Sampling` with the model's defaults filled in. It refuses what the model cannot follow."""

    def __init__(
        self,
        runtime: Runtime,
        sampling: Sampling,
        reply: Reply,
        stops: Callable[[tuple[str, ...], Detokenizer], StopStrings],
    ) -> None:
        sampling = self._sampling = with_defaults(sampling, runtime.generation_config)
        vocab = runtime.target.spec.vocab
        biases = {int(token): bias for token, bias in (sampling.logit_bias or {}).items()}
        check_token_ids(sampling, vocab)
        self.text = runtime.detokenizer.for_row(sampling, reply.new_turn)
        # Special tokens may not reach the text, so a stop string that names one stops on its id.
        special, strings = runtime.detokenizer.special_ids, sampling.stop or ()
        self.stops = stops(tuple(stop for stop in strings if stop not in special), self.text)
        self._reply = reply
        self._closing = stops(reply.tags[1:], self.text) if reply.tags and self.stops else None
        self.min_tokens = sampling.min_tokens
        stop_ids = {special[stop] for stop in strings if stop in special}
        stop_ids.update(
            sampling.stop_token_ids or (), () if sampling.ignore_eos else runtime.eos_ids
        )
        self._stop_ids = frozenset(token for token in stop_ids if token < vocab)
        if sampling.min_tokens and len(self._stop_ids) == vocab:
            raise BatchspecError(
                "every token ends a completion, so sampling.min_tokens bans them all; "
                "shorten sampling.stop_token_ids"
            )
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
        self._grammar_states = (
            runtime.grammars.grammar_states(*structure, reply) if structure else None
        )

    def answer_finder(self) -> AnswerFinder | None:
        """Returns a finder for one request, if its stop strings must wait for its answer."""
        if self._reply.tags is None or self._closing is None:
            return None
        return AnswerFinder(self._reply.tags, self._reply.start, self.text, self._closing)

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


def cached_resolver(runtime: Runtime) -> Callable[[Sampling, Reply], ResolvedSampling]:
    """Returns a caching `ResolvedSampling` factory.

    Stop strings are cached separately, so rows that differ only in other settings share one
    `StopStrings` and what it has learned about tokens.
    """
    stops = lru_cache(256)(_stop_strings)
    return lru_cache(256)(partial(ResolvedSampling, runtime, stops=stops))


def _stop_strings(stops: tuple[str, ...], text: Detokenizer) -> StopStrings:
    for stop in stops if text.skips_special else ():
        if token := next((t for t in text.special_ids if t in stop and t != stop), None):
            log.warning(
                "the stop string %r holds the special token %s, which is not in the text unless "
                "sampling.skip_special_tokens=false",
                stop,
                token,
            )
    return StopStrings(stops, text)
