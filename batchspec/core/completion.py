"""The result for one sample of one row."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "error", "rejected"]
_LARGEST_EXPONENT = math.log(sys.float_info.max)


def acceptance_length(histogram: Sequence[int]) -> float | None:
    """Slot j counts the steps that kept j drafts. Without any step, there is no length."""
    steps = sum(histogram)
    return 1 + sum(kept * n for kept, n in enumerate(histogram)) / steps if steps else None


def assistant_message(
    content: str | None, reasoning: str | None, tool_calls: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns a message as chat templates and TRL read it, without empty reasoning or calls."""
    optional = {"reasoning_content": reasoning, "tool_calls": tool_calls}
    given = {key: value for key, value in optional.items() if value}
    return {"role": "assistant", "content": content or "", **given}


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The fields mean what the output columns of the same names do; `text` is `completion`."""

    row_index: int
    sample_index: int
    text: str | None = None
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason
    error: str | None = None
    prompt_tokens: int = 0
    # This many of the prompt's tokens came from the prefix cache, which depends on what ran before.
    cached_tokens: int = field(default=0, compare=False)
    num_steps: int = 0
    num_draft_tokens: int = 0
    # Item k counts the speculative steps in which exactly k draft tokens were accepted.
    acceptance_histogram: list[int] = field(default_factory=list)
    # These four are None unless they were requested, and always in an error row.
    logprobs: list[float] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    reasoning: str | None = None  # It is None unless thinking was split from `text`.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # if tools were offered

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def perplexity(self) -> float | None:
        """It is None unless `logprobs` were requested."""
        if not self.logprobs:
            return None
        loss = -math.fsum(self.logprobs) / len(self.logprobs)
        return math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf

    @property
    def num_spec_steps(self) -> int:
        return sum(self.acceptance_histogram)

    @property
    def num_accepted_draft_tokens(self) -> int:
        return sum(accepted * steps for accepted, steps in enumerate(self.acceptance_histogram))

    @property
    def mean_acceptance_length(self) -> float | None:
        return acceptance_length(self.acceptance_histogram)

    @property
    def draft_acceptance_rate(self) -> float | None:
        drafts = self.num_draft_tokens
        return self.num_accepted_draft_tokens / drafts if drafts else None


@dataclass(frozen=True, kw_only=True)
class Record(Completion):
    """The result of a recipe or of scoring, which has columns of its own in place of a text."""

    values: Mapping[str, Any] = field(default_factory=dict)  # A column that it lacks is null.
    nbytes: int = 0  # the size of the values in Arrow
    total_tokens: int = 0  # generated or scored, in all of its requests

    @property
    def completion_tokens(self) -> int:
        return self.total_tokens
