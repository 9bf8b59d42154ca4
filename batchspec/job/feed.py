"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchspec.core.errors import RowError
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import Work
from batchspec.inputs.formats.base import Chunk
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Source
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger
from batchspec.text.encode import PromptEncoder, Truncation
from batchspec.text.reasoning import ReasoningParser, Start
from batchspec.text.row_requests import RequestParser, RowRequest

# The reader shares the GIL with the engine, which is one step ahead of the GPU. A burst of work
# that is shorter than a step fits in that slack.
_BURST_ROWS = 16


@dataclass(frozen=True)
class StartDetector:
    """Decides whether a completion starts in its thinking, while its prompt is still at hand."""

    reasoning: ReasoningParser
    sampling: Sampling  # the job's settings, for rows without their own

    def detect(self, request: RowRequest, prompt: list[int], continued: str) -> Start:
        if structure_of(request.sampling or self.sampling):
            # Structured output is never split, since that would make it invalid.
            return Start.ANSWER
        return self.reasoning.start(prompt, continued)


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
        start_detector: StartDetector | None,
    ) -> None:
        self._source, self._plan, self._ledger = source, plan, ledger
        self._parser, self._encoder, self._truncation = parser, encoder, truncation
        self._start_detector = start_detector
        # This is set if the input is a stream that ends before the shard's rows do.
        self.stream_length: int | None = None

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
        requests = self._parser.parse(pa.concat_batches(rows))
        for i, offset in enumerate(offsets):
            if offset in chunk.faults:
                requests[i] = RowRequest(RowError(chunk.faults[offset]))
        size = chunk.batch.nbytes // len(chunk.batch)
        work = []
        prompts = self._encoder.encode([request.prompt for request in requests])
        for (row, samples), request, prompt, values in zip(
            pending, requests, prompts, rows, strict=True
        ):
            removed, start = 0, Start.ANSWER
            if self._truncation is not None and not isinstance(prompt, RowError):
                kept = self._truncation(prompt)
                prompt, removed = kept, len(prompt) - len(kept)
            if self._start_detector is not None and not isinstance(prompt, RowError):
                start = self._start_detector.detect(
                    request, prompt, self._encoder.continued(request.prompt)
                )
            tag = InputRow(values, size, removed, start)
            work.append(Work(row, samples, prompt, tag, request.sampling, request.logprobs_config))
        return work
