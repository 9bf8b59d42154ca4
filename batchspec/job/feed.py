"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import Reply, Work
from batchspec.inputs.formats.base import Chunk
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Source
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger
from batchspec.text.encode import PromptEncoder
from batchspec.text.reasoning import ReasoningParser
from batchspec.text.row_requests import RequestParser, RowRequest
from batchspec.text.truncate import Truncation

# The reader shares the GIL with the engine, which is one step ahead of the GPU. A burst of work
# that is shorter than a step fits in that slack.
_BURST_ROWS = 16


@dataclass(frozen=True)
class ReplyDetector:
    """Works out how a completion follows its prompt, while the prompt is still at hand."""

    reasoning: ReasoningParser | None
    sampling: Sampling  # the job's settings, for rows without their own
    version: int  # See `PromptOptions.version`.

    def detect(self, request: RowRequest, prompt: list[int], encoder: PromptEncoder) -> Reply:
        sampling = request.sampling or self.sampling
        new_turn = self.version > 1 and encoder.opens_turn(request.prompt)
        if self.reasoning is None:
            return Reply(new_turn)
        continued = encoder.continued(request.prompt)
        if self.version > 1:
            return self.reasoning.reply(prompt, continued, sampling, new_turn)
        # In version 1, stop strings and structures applied from the first token.
        if structure_of(sampling):
            return Reply()
        return Reply(start=self.reasoning.start(prompt, continued))


class Feed:
    """Yields batches of work. The ledger, never a reader's state, says which rows are left."""

    def __init__(
        self,
        source: Source,
        plan: InputPlan,
        ledger: Ledger,
        parser: RequestParser,
        encoder: PromptEncoder,
        truncation: Truncation | None,
        reply_detector: ReplyDetector,
    ) -> None:
        self._source, self._plan, self._ledger = source, plan, ledger
        self._parser, self._encoder, self._truncation = parser, encoder, truncation
        self._reply_detector = reply_detector
        # This is set if the input is a stream that ends before the shard's rows do.
        self.stream_length: int | None = None

    def __iter__(self) -> Iterator[list[Work[InputRow]]]:
        ledger, end = self._ledger, 0
        for chunk in self._source.read(self._plan, ledger.wanted):
            end = chunk.start + len(chunk.batch)
            if chunk.numbers is None:
                pending = ledger.pending(chunk.start, end)
            else:
                pending = [work for row in chunk.numbers for work in ledger.pending(row, row + 1)]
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
        requests = self._parser.parse(pa.concat_batches(rows), [row for row, _ in pending])
        for i, offset in enumerate(offsets):
            if offset in chunk.faults:
                requests[i] = RowRequest(RowError(chunk.faults[offset]))
        size = chunk.batch.nbytes // len(chunk.batch)
        work = []
        prompts = [request.prompt for request in requests]
        encoded = self._encoder.encode_truncated(prompts, self._truncation)
        for (row, samples), request, (prompt, removed), values in zip(
            pending, requests, encoded, rows, strict=True
        ):
            reply = Reply()
            if not isinstance(prompt, RowError):
                reply = self._reply_detector.detect(request, prompt, self._encoder)
            sampling = request.sampling or self._reply_detector.sampling
            tag = InputRow(values, size, removed, reply, sampling)
            work.append(
                Work(row, samples, prompt, tag, request.sampling, request.logprobs_config, reply)
            )
        return work
