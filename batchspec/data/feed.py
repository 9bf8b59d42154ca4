"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchspec.data.plan import InputPlan
from batchspec.data.prompts import PromptEncoder
from batchspec.data.shards import Ledger
from batchspec.data.source import Source
from batchspec.data.template import RowPrompts
from batchspec.data.truncation import Truncation
from batchspec.errors import RowError
from batchspec.work import Work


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
            if pending := self._ledger.pending(chunk.start, end):
                offsets = [row - chunk.start for row, _ in pending]
                rows = [chunk.batch.slice(offset, 1) for offset in offsets]
                whole = len(rows) == len(chunk.batch)
                prompts = self._prompts.of(chunk.batch if whole else pa.concat_batches(rows))
                for i, offset in enumerate(offsets):
                    if offset in chunk.faults:
                        prompts[i] = RowError(chunk.faults[offset])
                size = chunk.batch.nbytes // len(chunk.batch)
                encoded = self._encoder.encode(prompts)
                yield [
                    self._work(row, samples, prompt, values, size)
                    for (row, samples), prompt, values in zip(pending, encoded, rows, strict=True)
                ]
            if end >= self._ledger.rows.stop:
                return
        if self._plan.files is None:
            self.stream_length = end

    def _work(
        self,
        row: int,
        samples: Sequence[int],
        prompt: list[int] | RowError,
        values: pa.RecordBatch,
        size: int,
    ) -> Work[InputRow]:
        if self._truncation is None or isinstance(prompt, RowError):
            return Work(row, samples, prompt, InputRow(values, size, 0))
        kept = self._truncation(prompt)
        return Work(row, samples, kept, InputRow(values, size, len(prompt) - len(kept)))
