"""Turns the prompts of one call into work for the engine."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import count, repeat
from numbers import Integral
from typing import Any, TypeVar

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.core.work import Reply, Work
from batchspec.text.chat.tools import Tool
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.response import ResponseParser

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_ITERABLE = "prompts must be an iterable of prompts"


@dataclass(frozen=True, slots=True)
class PromptTag:
    """Travels with a prompt through the engine, and holds what finishing its completion needs."""

    position: int  # the prompt's place among those of its call
    reply: Reply
    sampling: Sampling
    tools: Sequence[Tool]


class PromptBatch:
    def __init__(
        self,
        prompts: Iterable[object],
        sampling: Sampling | Iterable[Sampling] | None,
        rows: Iterable[int] | None,
        logprobs_config: LogprobsConfig,
        encoder: PromptEncoder,
        responses: Callable[[], ResponseParser],  # Few calls need one, and it is slow to build.
        splits: bool,  # whether the model marks its thinking only by special tokens
    ) -> None:
        if hasattr(prompts, "columns"):  # a data frame iterates over its column names
            raise BatchspecError(f"{_ITERABLE}; pass a column, not a table")
        if isinstance(prompts, str | bytes | Mapping):
            raise BatchspecError(f"{_ITERABLE}; put a single one in a list")
        sampling = Sampling() if sampling is None else sampling
        if isinstance(sampling, Mapping | str) or not isinstance(sampling, Sampling | Iterable):
            raise _not_sampling(sampling)
        self.shared = sampling if isinstance(sampling, Sampling) else Sampling()
        self.logprobs_config = logprobs_config
        self._each = repeat(sampling) if isinstance(sampling, Sampling) else sampling
        self._prompts, self._rows = prompts, rows
        self._encoder, self._responses, self._splits = encoder, responses, splits

    def work(self) -> Iterator[Work[PromptTag]]:
        prompts, rows = self._prompts, self._rows
        for given, name in ((rows, "row_indices"), (self._each, "sampling settings")):
            if (
                isinstance(prompts, Sized)
                and isinstance(given, Sized)
                and len(prompts) != len(given)
            ):
                raise BatchspecError(f"there are {len(prompts)} prompts, but {len(given)} {name}")
        numbered = _paired(prompts, count() if rows is None else rows, "row_indices")
        items = _paired(numbered, self._each, "sampling settings")
        for position, ((prompt, row), own) in enumerate(items):
            if not isinstance(row, Integral) or row < 0:
                raise BatchspecError(f"a row index must be a whole number from 0, not {row!r}")
            if not isinstance(own, Sampling):
                raise _not_sampling(own)
            yield self._work(position, prompt, int(row), own)

    def finish(self, tag: PromptTag, completion: Completion) -> Completion:
        if not self._parses(tag.tools, tag.sampling):
            return completion
        return self._responses().completed(completion, tag.reply, tag.sampling, tag.tools)

    def _parses(self, tools: Sequence[Tool], sampling: Sampling) -> bool:
        return bool(tools) or (self._splits and sampling.skip_special_tokens)

    def _work(self, position: int, prompt: object, row: int, sampling: Sampling) -> Work[PromptTag]:
        encoder, reply = self._encoder, Reply()
        (tokens,) = encoder.encode([prompt])
        tools: Sequence[Tool] = ()
        if not isinstance(tokens, RowError):
            reply, tools = Reply(encoder.opens_turn(prompt)), encoder.tools_of(prompt)
            if self._parses(tools, sampling) or sampling.max_thinking_tokens:
                continued = encoder.continued(prompt)
                reply = self._responses().reply(tokens, continued, sampling, reply.new_turn)
            if tools and position == 0 and self._responses().refusal(encoder.example_call):
                log.warning("this model's tool calls cannot be parsed, so they stay in the text")
        tag = PromptTag(position, reply, sampling, tools)
        return Work(row, range(sampling.n), tokens, tag, sampling, self.logprobs_config, reply)


def _paired(items: Iterable[Item], others: Iterable[Any], name: str) -> Iterator[tuple[Item, Any]]:
    others, missing = iter(others), object()
    for item in items:
        if (other := next(others, missing)) is missing:
            raise BatchspecError(f"there are more prompts than {name}")
        yield item, other


def _not_sampling(given: object) -> BatchspecError:
    return BatchspecError(
        f"sampling must be a Sampling, or one for each prompt, not {type(given).__name__}"
    )
