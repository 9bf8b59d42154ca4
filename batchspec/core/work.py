"""What passes between a source of prompts and the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

from batchspec.core.completion import Completion
from batchspec.core.errors import RowError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling

Tag = TypeVar("Tag")
# In gpt-oss's Harmony format, the first opens the thinking, and the second leads on to the answer.
HARMONY_TAGS = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
)


class Start(IntEnum):
    """The section, thinking or answer, in which a completion begins."""

    EITHER = 0  # The model decides, by opening a thinking block or not.
    THINKING = 1  # The prompt has already opened the block.
    ANSWER = 2


@dataclass(frozen=True, slots=True)
class Reply:
    """How a completion follows its prompt."""

    new_turn: bool = False  # The completion is a message of its own, and continues no text.
    start: Start = Start.ANSWER
    # These tags enclose any thinking. Stop strings and structured output apply only after the
    # closing tag or, if this is None, from the first token.
    tags: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Work(Generic[Tag]):
    """One tokenized prompt. The engine makes a request of it for each of its samples."""

    row_index: int
    samples: Sequence[int]  # the sample indices still to generate
    prompt: list[int] | RowError
    tag: Tag  # This is the caller's own record of the row. It comes back with each completion.
    # These are the row's own settings, which replace the run's. `samples` replaces `sampling.n`.
    sampling: Sampling | None = None
    logprobs_config: LogprobsConfig | None = None
    reply: Reply = Reply()
    # If these tokens are given, they are scored and become the completion, and nothing is sampled.
    answer: Sequence[int] | None = None
    # A recipe makes several calls for one row and sample. This salts each one's sampling noise.
    call: bytes = b""
    # A follow-up extends a recent request. It is scheduled early, while that prefix is cached.
    follow_up: bool = False


@dataclass(frozen=True)
class Progress(Generic[Tag]):
    """The outcome of one step."""

    completions: list[tuple[Tag, Completion]]
    tokens: int  # generated in this step, for finished and running requests alike
    running: int  # samples taken from the source and not yet finished
    # Only `drafter=learn` sets these two.
    steps: int = 0  # requests that got tokens, each of which counts as one step
    training: bool = False  # A head is being trained between the steps.
