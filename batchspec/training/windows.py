"""Which text is trained on and which is held out, and how it is cut into batches."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from batchspec.core.errors import BatchspecError
from batchspec.core.transcript import Transcript
from batchspec.models.spec import ModelSpec

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 512  # of the input rows
_MOST_ANCHORS = 1024  # in a window; attention's masks grow with the square
_COVERAGE = 0.998  # of the completions' tokens by the draft vocabulary
_VOCAB_RANGE = (8192, 32000)


@dataclass(frozen=True)
class TrainingWindow:
    """A transcript from `start` to `end`.

    Each token from `first` to the last but one is drafted from. Those before are only attended to.
    """

    transcript: Transcript
    start: int
    first: int
    end: int

    @property
    def anchors(self) -> int:
        return self.end - 1 - self.first

    @property
    def tokens(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class BatchLimits:
    """All three count padding. One window is a batch even if it has more tokens."""

    rows: int
    anchors: int
    tokens: int


def usable(transcripts: Iterable[Transcript], target: ModelSpec) -> list[Transcript]:
    """Text that was tokenized again, or that another model wrote, may not fit the target."""
    cut = (replace(t, tokens=t.tokens[: target.context]) for t in transcripts)
    return [t for t in cut if len(t.tokens) - t.prompt_tokens > 1 and t.tokens.max() < target.vocab]


def split(transcripts: Sequence[Transcript]) -> tuple[list[Transcript], list[Transcript]]:
    """To train on, and held out. The samples of a row stay together."""
    rows = sorted({transcript.row_index for transcript in transcripts})
    if len(rows) < 2:
        raise BatchspecError(
            "training needs at least two rows with completions of two tokens or more, one of "
            f"them to hold out, and found {len(rows)}"
        )
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(rows))))
    held = {row: place for place, row in enumerate(random.Random(0).sample(rows, count))}
    held_out = [transcript for transcript in transcripts if transcript.row_index in held]
    held_out.sort(key=lambda transcript: (transcript.sample_index, held[transcript.row_index]))
    return [t for t in transcripts if t.row_index not in held], held_out


def draft_vocabulary(transcripts: Sequence[Transcript], vocab: int) -> NDArray[np.int64]:
    """The ids that the head can draft, ascending. A smaller output layer drafts faster."""

    def counts(parts: Iterable[NDArray[np.int32]]) -> NDArray[np.int64]:
        return np.bincount(np.concatenate(list(parts)), minlength=vocab)

    written = counts(t.tokens[t.prompt_tokens :] for t in transcripts)
    # Ties go to the prompts' tokens and then to low ids, which tokenizers give to common text.
    order = np.lexsort((-counts(t.tokens[: t.prompt_tokens] for t in transcripts), -written))
    needed = int(np.searchsorted(written[order].cumsum(), _COVERAGE * written.sum())) + 1
    return np.sort(order[: np.clip(-(-needed // 256) * 256, *_VOCAB_RANGE)])


def pools_of(transcripts: Iterable[Transcript], tokens: int) -> Iterator[list[Transcript]]:
    """Each pool has at most this many tokens, or else one transcript."""
    pool: list[Transcript] = []
    held = 0
    for transcript in transcripts:
        if pool and held + len(transcript.tokens) > tokens:
            yield pool
            pool, held = [], 0
        pool.append(transcript)
        held += len(transcript.tokens)
    if pool:
        yield pool


def windows_of(
    transcripts: Iterable[Transcript], limits: BatchLimits, reach: int
) -> list[TrainingWindow]:
    """A window starts `reach` tokens before its first anchor, or with 0 where its text does."""
    span = min(_MOST_ANCHORS, limits.anchors)
    return [
        TrainingWindow(
            transcript,
            start=max(0, first - reach) if reach else 0,
            first=first,
            end=min(first + span + 1, len(transcript.tokens)),
        )
        for transcript in transcripts
        for first in range(transcript.prompt_tokens, len(transcript.tokens) - 1, span)
    ]


def batches_of(
    windows: Iterable[TrainingWindow], limits: BatchLimits
) -> Iterator[list[TrainingWindow]]:
    batch: list[TrainingWindow] = []
    anchors = tokens = 0
    for window in windows:
        rows, anchors, tokens = (
            len(batch) + 1,
            max(anchors, window.anchors),
            max(tokens, window.tokens),
        )
        full = (
            rows > limits.rows or rows * anchors > limits.anchors or rows * tokens > limits.tokens
        )
        if batch and full:
            yield batch
            batch, anchors, tokens = [], window.anchors, window.tokens
        batch.append(window)
    if batch:
        yield batch
