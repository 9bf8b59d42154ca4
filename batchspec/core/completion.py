"""The result for one sample of one row."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "error"]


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
    num_steps: int = 0
    num_draft_tokens: int = 0
    acceptance_histogram: list[int] = field(default_factory=list)
    # These four are None unless they were requested, and always in an error row.
    logprobs: list[float] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    prompt_logprobs: list[float | None] | None = None

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_spec_steps(self) -> int:
        return sum(self.acceptance_histogram)

    @property
    def num_accepted_draft_tokens(self) -> int:
        return sum(accepted * steps for accepted, steps in enumerate(self.acceptance_histogram))

    @property
    def mean_acceptance_length(self) -> float | None:
        steps = self.num_spec_steps
        return 1 + self.num_accepted_draft_tokens / steps if steps else None

    @property
    def draft_acceptance_rate(self) -> float | None:
        drafts = self.num_draft_tokens
        return self.num_accepted_draft_tokens / drafts if drafts else None
