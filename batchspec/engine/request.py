"""One sample of one prompt, and what it has generated."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from batchspec.cache.pool import extend_hashes
from batchspec.core.completion import FinishReason
from batchspec.engine.request_logprobs import RequestLogprobs
from batchspec_kernels.attention.paging import PAGE_SIZE

if TYPE_CHECKING:  # Only a job with a grammar loads its library.
    from batchspec.engine.request_grammar import GrammarState


@dataclass(frozen=True)
class Penalties:
    """Changes to the logits before each draw."""

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    min_tokens: int = 0  # The stop ids cannot be drawn until there are this many.
    biases: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Acceptance:
    """Counts over the tokens kept, so that completion tokens = steps + accepted."""

    steps: int
    drafted: int
    histogram: tuple[int, ...]  # Entry j counts the steps with drafts that kept j of them.


@dataclass(eq=False)
class Request:
    """Once added, only the engine writes to it."""

    prompt: list[int]
    max_tokens: int
    key: int
    settings: tuple[float, float, float, float]  # temperature, top-k, top-p, min-p
    stop_ids: frozenset[int] = frozenset()
    penalties: Penalties | None = None
    grammar: "GrammarState | None" = None
    logprobs: RequestLogprobs | None = None
    origin: tuple[int, int] = (0, 0)  # These are the indices of its row and sample.
    urgent: bool = False  # It starts before the requests that are waiting.
    output: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # The prefix cache had this many at its first admission.
    finish_reason: FinishReason | None = None
    error: str | None = None
    _hashes: list[bytes] = field(default_factory=list)
    _emitted: list[int] = field(default_factory=list)  # per step: tokens
    _drafted: list[int] = field(default_factory=list)  # per step: drafts verified

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some of the prompt's log-probabilities are wanted and still missing."""
        if not (self.logprobs and self.logprobs.config.prompt_logprobs):
            return False
        return len(self.logprobs.prompt) < len(self.prompt) - 1

    @property
    def shareable(self) -> int:
        """This many tokens may come from the prefix cache, which gives no logits."""
        if self.logprobs and self.needs_prompt_logprobs:
            return len(self.logprobs.prompt)
        return self.first_unscored - 1

    @property
    def first_unscored(self) -> int:
        """The position of the first forced token that still lacks its logprobs, or else the end."""
        if self.logprobs and self.logprobs.has_output_logprobs:
            return len(self.prompt) + min(self.logprobs.scored, len(self.output))
        return len(self)

    def page_hashes(self, lookahead: int) -> list[bytes]:
        """Returns the prefix cache's hash of each full page so far. None is computed twice."""
        start = len(self._hashes) * PAGE_SIZE
        if len(self) >= start + PAGE_SIZE + lookahead:
            tail = self.prompt[start:] + self.output[max(0, start - len(self.prompt)) :]
            extend_hashes(self._hashes, tail, lookahead)
        return self._hashes

    def extend(self, tokens: list[int], drafted: int) -> None:
        """Records a step's tokens, up to the first that is an EOS."""
        before = len(self.output)
        self.output += tokens
        self._emitted.append(len(tokens))
        self._drafted.append(drafted)
        if not self.stop_ids.isdisjoint(tokens):
            self.stop(before + 1 + min(map(tokens.index, self.stop_ids.intersection(tokens))))

    def force(self, tokens: Sequence[int]) -> None:
        """Appends tokens that are not sampled, while the request is not running.

        Each counts as a step without drafts. Any tokens that were cut off before are forgotten.
        """
        kept = len(self.output)
        steps = bisect_left([0, *accumulate(self._emitted)], kept)
        del self._emitted[steps:], self._drafted[steps:]
        if steps:
            self._emitted[-1] -= sum(self._emitted) - kept
        self._emitted += [1] * len(tokens)
        self._drafted += [0] * len(tokens)
        self.output += tokens
        self._hashes, self.finish_reason, self.error = [], None, None
        if self.logprobs:
            self.logprobs.truncate(kept)
        if self.grammar:
            self.grammar.restart(self.output)

    def stop(self, at_token: int) -> None:
        """Ends with the first `at_token` output tokens, whatever ended the request after them."""
        del self.output[at_token:]
        self.finish_reason, self.error = "stop", None

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "error", error

    def fail_to_draw(self) -> None:
        if self.grammar and self.grammar.failure:
            self.fail(f"grammar_failed: {self.grammar.failure}")
        else:
            self.fail("non_finite_logits: the model overflowed; try a wider model.dtype")

    def acceptance(self) -> Acceptance:
        """A step's last kept token is the target's own, even if a cut left a draft there."""
        left, steps, drafts = len(self.output), 0, 0
        kept: Counter[int] = Counter()
        for emitted, drafted in zip(self._emitted, self._drafted, strict=True):
            if left <= 0:
                break
            if drafted:
                kept[min(emitted, left) - 1] += 1
            left, steps, drafts = left - emitted, steps + 1, drafts + drafted
        return Acceptance(steps, drafts, tuple(kept[j] for j in range(max(kept, default=-1) + 1)))
