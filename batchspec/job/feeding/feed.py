"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.work import Work
from batchspec.inputs.formats.base import Chunk
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Reader
from batchspec.job.feeding.prefix_order import in_prefix_order
from batchspec.job.feeding.row_notes import RowNotes
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger
from batchspec.text.encode import PromptEncoder
from batchspec.text.row_requests import RequestParser, RowRequest
from batchspec.text.truncate import Truncation

# The reader shares the GIL with the engine, which is one step ahead of the GPU. A burst of work
# that is shorter than a step fits in that slack.
_BURST_ROWS = 16


class Feed:
    """Yields batches of work. The ledger, never a reader's state, says which rows are left."""

    def __init__(
        self,
        source: Reader,
        plan: InputPlan,
        ledger: Ledger,
        parser: RequestParser | None,  # A recipe has none, and takes the rows without prompts.
        encoder: PromptEncoder,
        truncation: Truncation | None,
        notes: RowNotes,
    ) -> None:
        self._source, self._plan, self._ledger = source, plan, ledger
        self._parser, self._encoder, self._truncation = parser, encoder, truncation
        self._notes = notes
        # This is set if the input is a stream that ends before the shard's rows do.
        self.stream_length: int | None = None

    def __iter__(self) -> Iterator[list[Work[InputRow]]]:
        return in_prefix_order(self.in_input_order(), attrgetter("size"), _BURST_ROWS)

    def in_input_order(self) -> Iterator[list[Work[InputRow]]]:
        ledger, end = self._ledger, 0
        for chunk in self._source.read(self._plan, ledger.wanted):
            end = chunk.start + len(chunk.batch)
            if chunk.numbers is None:
                pending = ledger.pending(chunk.start, end)
            else:
                pending = [work for row in chunk.numbers for work in ledger.pending(row, row + 1)]
            if self._parser and self._parser.per_sample:
                pending = [(row, [sample]) for row, samples in pending for sample in samples]
            offsets = {row: i for i, row in enumerate(chunk.numbers or range(chunk.start, end))}
            for first in range(0, len(pending), _BURST_ROWS):
                burst = pending[first : first + _BURST_ROWS]
                yield self._prepare_or_fail(chunk, burst, [offsets[row] for row, _ in burst])
            if chunk.numbers is None and end >= ledger.rows.stop:
                return
        if self._plan.files is None:
            self.stream_length = end

    def _prepare_or_fail(
        self, chunk: Chunk, pending: Sequence[tuple[int, Sequence[int]]], offsets: list[int]
    ) -> list[Work[InputRow]]:
        """Fails a row that breaks a parser, since it would otherwise end every run of its shard."""
        try:
            return self._prepare(chunk, pending, offsets)
        except (BatchspecError, OSError, MemoryError):  # These say nothing about one row.
            raise
        except Exception as error:
            failure = RowError(f"bad_row: it gives no prompt: {error!r:.400}")
        if len(pending) > 1:
            singles = zip(pending, offsets, strict=True)
            return [w for one, at in singles for w in self._prepare_or_fail(chunk, [one], [at])]
        size = chunk.batch.nbytes // len(chunk.batch)
        return [Work(*pending[0], failure, InputRow(chunk.batch.slice(offsets[0], 1), size, 0))]

    def _prepare(
        self, chunk: Chunk, pending: Sequence[tuple[int, Sequence[int]]], offsets: list[int]
    ) -> list[Work[InputRow]]:
        rows = [chunk.batch.slice(offset, 1) for offset in offsets]
        size = chunk.batch.nbytes // len(chunk.batch)
        if self._parser is None:
            faults = (chunk.faults.get(offset) for offset in offsets)
            return [
                Work(*item, RowError(fault) if fault else [], InputRow(values, size, 0))
                for item, fault, values in zip(pending, faults, rows, strict=True)
            ]
        indices, firsts = [row for row, _ in pending], [samples[0] for _, samples in pending]
        requests = [
            request.for_encoder(self._encoder)
            for request in self._parser.parse(pa.concat_batches(rows), indices, firsts)
        ]
        for i, offset in enumerate(offsets):
            if offset in chunk.faults:
                requests[i] = RowRequest(RowError(chunk.faults[offset]))
        work = []
        prompts = [request.prompt for request in requests]
        encoded = self._encoder.encode_truncated(prompts, self._truncation)
        for (row, samples), request, (prompt, removed), values in zip(
            pending, requests, encoded, rows, strict=True
        ):
            tag = InputRow(values, size, removed)
            if not isinstance(prompt, RowError):
                noted = self._notes.noted(tag, request, prompt)
                prompt, tag = (noted, tag) if isinstance(noted, RowError) else (prompt, noted)
            own = request.sampling, request.logprobs_config
            work.append(Work(row, samples, prompt, tag, *own, tag.reply))
        return work
