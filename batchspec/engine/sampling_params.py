"""Resolves sampling settings against one model, into the form that the engine's requests take."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import (
    Sampling,
    check_token_ids,
    kernel_settings,
    noise_key,
    structure_of,
    with_defaults,
)
from batchspec.core.work import HARMONY_TAGS, Reply, Start, Work
from batchspec.engine.request import Penalties, Request
from batchspec.engine.runtime import Runtime
from batchspec.engine.thinking import ThinkingBudget
from batchspec.text.detokenize import Detokenizer, StopStrings
from batchspec.text.parsers.harmony import FinalChannelFinder
from batchspec.text.parsers.reasoning import AnswerFinder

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
        watches = self.stops or sampling.max_thinking_tokens
        self._closing = stops(reply.tags[1:], self.text) if reply.tags and watches else None
        self._closing_ids: list[int] = []
        if sampling.max_thinking_tokens and reply.start != Start.ANSWER:
            if reply.tags is None:
                raise BatchspecError(
                    "sampling.stop holds the tag that closes the thinking, so no answer could "
                    "follow sampling.max_thinking_tokens"
                )
            self._closing_ids = runtime.tokenizer.encode(reply.tags[1], add_special_tokens=False)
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
        finder = FinalChannelFinder if self._reply.tags == HARMONY_TAGS else AnswerFinder
        return finder(self._reply.tags, self._reply.start, self.text, self._closing)

    def thinking_budget(self) -> ThinkingBudget | None:
        """Returns the budget of one request, if it has one and may think."""
        tokens = self._sampling.max_thinking_tokens
        if not (tokens and self._closing_ids and (finder := self.answer_finder())):
            return None
        return ThinkingBudget(tokens, self._closing_ids, finder, self.text)

    def request(self, prompt: list[int], work: Work[Any], sample_index: int) -> Request:
        return Request(
            prompt=prompt,
            max_tokens=self._sampling.max_tokens,
            key=noise_key(self._sampling.seed, work.row_index, sample_index, work.call),
            settings=self._settings,
            stop_ids=self._stop_ids,
            penalties=self._penalties,
            grammar=self._grammar_states() if self._grammar_states else None,
            origin=(work.row_index, sample_index),
            urgent=work.follow_up,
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
