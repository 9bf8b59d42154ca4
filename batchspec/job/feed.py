"""Reads a shard's unfinished rows and turns them into work for the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchspec.core.errors import RowError
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import Work
from batchspec.inputs.formats.protocol import Chunk
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Source
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger
from batchspec.text.encode import PromptEncoder
from batchspec.text.reasoning import Reasoning, Start
from batchspec.text.row_requests import RequestParser, RowRequest
from batchspec.text.truncation import Truncation

# The reader shares the GIL with the engine, which is one step ahead of the GPU. A burst of work
# that is shorter than a step fits in that slack.
_BURST_ROWS = 16


@dataclass(frozen=True)
class Starts:
    """Tells whether each completion starts in its thinking, while the prompt is still at hand."""

    reasoning: Reasoning
    sampling: Sampling  # the job's

    def of(self, ask: RowRequest, prompt: list[int], continued: str) -> Start:
        if structure_of(ask.sampling or self.sampling):
            return Start.ANSWER  # or it would not stay valid
        return self.reasoning.start(prompt, continued)


class Feed:
    """Iterates over lists of work. Progress comes from the ledger, never from a reader's state."""

    def __init__(
        self,
        source: Source,
        plan: InputPlan,
        ledger: Ledger,
        asks: RequestParser,
        encoder: PromptEncoder,
        truncation: Truncation | None,
        starts: Starts | None,
    ) -> None:
        self._source, self._plan, self._ledger = source, plan, ledger
        self._asks, self._encoder, self._truncation = asks, encoder, truncation
        self._starts = starts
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
        asks = self._asks.of(pa.concat_batches(rows))
        for i, offset in enumerate(offsets):
            if offset in chunk.faults:
                asks[i] = RowRequest(RowError(chunk.faults[offset]))
        size = chunk.batch.nbytes // len(chunk.batch)
        work = []
        prompts = self._encoder.encode([ask.prompt for ask in asks])
        for (row, samples), ask, prompt, values in zip(pending, asks, prompts, rows, strict=True):
            removed, start = 0, Start.ANSWER
            if self._truncation is not None and not isinstance(prompt, RowError):
                kept = self._truncation(prompt)
                prompt, removed = kept, len(prompt) - len(kept)
            if self._starts is not None and not isinstance(prompt, RowError):
                start = self._starts.of(ask, prompt, self._encoder.continued(ask.prompt))
            tag = InputRow(values, size, removed, start)
            work.append(Work(row, samples, prompt, tag, ask.sampling, ask.logprobs_config))
        return work
