"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchspec.data.formats.protocol import Chunk
from batchspec.data.plan import InputPlan
from batchspec.data.prompts import PromptEncoder
from batchspec.data.shards import Ledger
from batchspec.data.source import Source
from batchspec.data.template import RowPrompts
from batchspec.data.truncation import Truncation
from batchspec.errors import RowError
from batchspec.work import Work

# The reader shares the GIL with the engine, which is one step ahead of the GPU. A burst of work
# that is shorter than a step fits in that slack.
_BURST_ROWS = 16


@dataclass(frozen=True, slots=True)
class InputRow:
    values: pa.RecordBatch  # one row
    size: int  # its share of its batch's bytes
    truncated_tokens: int


class Feed:
    """Iterates over lists of work. Progress comes from the ledger, never from a reader's state."""

    def __init__(
        self,
        source: Source,
        plan: InputPlan,
        ledger: Ledger,
        prompts: RowPrompts,
        encoder: PromptEncoder,
        truncation: Truncation | None,
    ) -> None:
        self._source, self._plan, self._ledger = source, plan, ledger
        self._prompts, self._encoder, self._truncation = prompts, encoder, truncation
        self.stream_length: int | None = None  # set if a stream ends before the shard's rows do

    def __iter__(self) -> Iterator[list[Work[InputRow]]]:
        end = 0
        for chunk in self._source.read(self._plan, self._ledger.wanted):
            end = chunk.start + len(chunk.batch)
            for start in range(chunk.start, end, _BURST_ROWS * self._ledger.rows.step):
                stop = min(end, start + _BURST_ROWS * self._ledger.rows.step)
                if pending := self._ledger.pending(start, stop):
                    yield self._prepare(chunk, pending)
            if end >= self._ledger.rows.stop:
                return
        if self._plan.files is None:
            self.stream_length = end

    def _prepare(
        self, chunk: Chunk, pending: Sequence[tuple[int, Sequence[int]]]
    ) -> list[Work[InputRow]]:
        offsets = [row - chunk.start for row, _ in pending]
        rows = [chunk.batch.slice(offset, 1) for offset in offsets]
        prompts = self._prompts.of(pa.concat_batches(rows))
        for i, offset in enumerate(offsets):
            if offset in chunk.faults:
                prompts[i] = RowError(chunk.faults[offset])
        size = chunk.batch.nbytes // len(chunk.batch)
        work = []
        for (row, samples), prompt, values in zip(
            pending, self._encoder.encode(prompts), rows, strict=True
        ):
            removed = 0
            if self._truncation is not None and not isinstance(prompt, RowError):
                kept = self._truncation(prompt)
                prompt, removed = kept, len(prompt) - len(kept)
            work.append(Work(row, samples, prompt, InputRow(values, size, removed)))
        return work
