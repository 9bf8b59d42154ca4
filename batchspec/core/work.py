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

    EITHER = 0
    THINKING = 1
    ANSWER = 2


@dataclass(frozen=True, slots=True)
class Reply:
    """How a completion follows its prompt."""

    new_turn: bool = False  # The completion is a message of its own, and continues no text.
    start: Start = Start.ANSWER
    # These tags enclose any thinking, and stop strings and structures apply only after it. If this
    # is None, they apply from the first token.
    tags: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Work(Generic[Tag]):
    row_index: int
    samples: Sequence[int]  # the sample indices still to generate
    prompt: list[int] | RowError
    tag: Tag  # Each completion carries the tag back, so results are never joined by position.
    # These are the row's own settings, which replace the run's. `samples` replaces `sampling.n`.
    sampling: Sampling | None = None
    logprobs_config: LogprobsConfig | None = None
    reply: Reply = Reply()
    # If these tokens are given, they are scored and become the completion, and nothing is sampled.
    answer: Sequence[int] | None = None
    call: bytes = b""  # Calls of one row and sample that differ in this get independent noise.
    follow_up: bool = False  # It extends a recent request, so it runs while that one is cached.


@dataclass(frozen=True)
class Progress(Generic[Tag]):
    """The outcome of one step."""

    completions: list[tuple[Tag, Completion]]
    tokens: int  # generated in this step, for finished and running requests alike
    running: int  # samples taken from the source and not yet finished
    # Only `drafter=learn` sets these two.
    steps: int = 0  # requests that got tokens, each of which counts as one step
    training: bool = False  # A head is being trained between the steps.
