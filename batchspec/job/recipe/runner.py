"""Starts a recipe for each sample as the engine has room, and turns its outcome into a row."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from batchspec.core.completion import Completion, FinishReason
from batchspec.core.errors import RowError
from batchspec.core.work import Progress, Work
from batchspec.engine.call_queue import Batcher, CallQueue
from batchspec.inputs.cells import cell_values
from batchspec.job.recipe.calls import CallFailed, SampleCalls, TooManyCalls
from batchspec.job.recipe.event_loop import Overdue, RecipeLoop
from batchspec.job.recipe.generate import Generate, Prompter
from batchspec.job.recipe.load import Recipe
from batchspec.output.schema import InputRow

log = logging.getLogger(__name__)

# New samples start until this many calls wait for the engine. A step admits far fewer.
_READ_AHEAD = 128
_MOST_TRACEBACKS = 10
# Slurm and Ctrl-C signal a recipe's subprocesses too, and a sample may take their death for a
# result. So a row is held back this long, by which time the job has seen the signal and stopped.
_HOLD_SECONDS = 0.3


@dataclass(eq=False)
class _Sample:
    row: InputRow
    calls: SampleCalls
    task: asyncio.Task[None] | None = None
    own_seconds: float = 0.0  # the time in which none of its calls was running


class RecipeRunner:
    """`run` drives the engine. The other methods run on the recipes' thread."""

    def __init__(self, recipe: Recipe, prompter: Prompter, batcher: Batcher) -> None:
        self._recipe, self._prompter, self._batcher = recipe, prompter, batcher
        self._limit = recipe.options.timeout_seconds
        self._queue, self._loop = CallQueue(), RecipeLoop()
        self._running: set[_Sample] = set()
        self._finished: deque[tuple[InputRow, Completion]] = deque()
        self._begun = 0  # This many samples have run up to their first wait.
        self._logged: set[str] = set()

    def run(
        self, source: Iterable[Work[InputRow] | None]
    ) -> Generator[Progress[InputRow], None, None]:
        samples, reading, started, ended = _samples(source), True, 0, 0
        held: deque[tuple[float, tuple[InputRow, Completion]]] = deque()  # by time of release
        steps = self._queue.serve(self._batcher, lambda: reading or ended < started or bool(held))
        with self._loop, closing(steps):
            clock = asyncio.run_coroutine_threadsafe(self._keep_time(), self._loop.loop)
            for progress in steps:
                now, finished = time.monotonic(), []
                for _ in range(len(self._finished)):
                    held.append((now + _HOLD_SECONDS, self._finished.popleft()))
                    ended += 1
                while held and held[0][0] <= now:
                    finished.append(held.popleft()[1])
                room = min(
                    _READ_AHEAD - self._queue.backlog - (started - self._begun),
                    self._recipe.options.concurrency - (started - ended),
                )
                new: list[tuple[Work[InputRow], int]] = []
                try:
                    while reading and len(new) < room and (sample := next(samples)):
                        new.append(sample)
                except StopIteration:
                    reading = False
                if new:
                    started += len(new)
                    self._loop.loop.call_soon_threadsafe(self._start, new)
                if stack := self._loop.interrupt_after(self._limit):
                    log.warning("a recipe has blocked all others for too long, here:\n%s", stack)
                yield Progress(finished, progress.tokens, started - ended + len(held))
            clock.cancel()

    def _start(self, samples: list[tuple[Work[InputRow], int]]) -> None:
        most = self._recipe.options.max_calls
        for work, index in samples:
            calls = SampleCalls(work.row_index, index, self._queue, self._loop, most)
            self._running.add(sample := _Sample(work.tag, calls))
            sample.task = self._loop.start(self._run_sample(sample, work))
            self._loop.lineages[sample.task] = calls.lineage
        self._loop.loop.call_soon(self._count_begun, len(samples))

    def _count_begun(self, count: int) -> None:
        self._begun += count
        self._queue.wake()

    async def _run_sample(self, sample: _Sample, work: Work[InputRow]) -> None:
        recipe, calls = self._recipe, sample.calls
        try:
            if isinstance(work.prompt, RowError):
                raise work.prompt
            row = _row(work.tag, calls.row_index, calls.sample_index)
            arguments = deepcopy(recipe.options.args or {})
            returned = await recipe.function(row, Generate(self._prompter, calls), **arguments)
            if returned is None:
                self._end(sample, "rejected")
            else:
                self._end(sample, "stop", None, *recipe.returns.convert(returned))
        except BaseException as error:
            self._fail(sample, error)

    def _fail(self, sample: _Sample, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):  # A TaskGroup's first failure ended it.
            error = error.exceptions[0]
        if isinstance(error, RowError | CallFailed | TooManyCalls):
            self._end(sample, "error", str(error))
        elif isinstance(error, Overdue):
            self._time_out(sample)
        else:
            if not isinstance(error, asyncio.CancelledError):
                self._log_once(error, sample.calls.row_index)
            self._end(sample, "error", f"recipe_error: {self._recipe.describe(error)}")

    async def _keep_time(self) -> None:
        while True:
            seconds = await self._loop.tick(min(1.0, self._limit / 10))
            for sample in [sample for sample in self._running if not sample.calls.waiting]:
                sample.own_seconds += seconds
                if sample.own_seconds > self._limit and sample.task:
                    self._time_out(sample)
                    sample.task.cancel()

    def _time_out(self, sample: _Sample) -> None:
        cause = f"it took more than recipe.timeout_seconds={self._limit:g}, apart from its calls"
        self._end(sample, "error", f"recipe_timeout: {cause}")

    def _end(
        self,
        sample: _Sample,
        reason: FinishReason,
        error: str | None = None,
        values: Mapping[str, Any] | None = None,
        nbytes: int = 0,
    ) -> None:
        """Only a sample's first end counts, since a recipe may go on after it was cancelled."""
        if sample in self._running:
            self._running.remove(sample)
            record = sample.calls.close(reason, error, values or {}, nbytes)
            self._finished.append((sample.row, record))
            self._queue.wake()

    def _log_once(self, error: BaseException, row_index: int) -> None:
        kind = f"{type(error)} {self._recipe.describe(error).rpartition('(')[2]}"
        if kind not in self._logged and len(self._logged) < _MOST_TRACEBACKS:
            self._logged.add(kind)
            log.warning("the recipe failed on row %d", row_index, exc_info=error)


def _samples(
    source: Iterable[Work[InputRow] | None],
) -> Iterator[tuple[Work[InputRow], int] | None]:
    for work in source:
        yield from [None] if work is None else ((work, index) for index in work.samples)


def _row(row: InputRow, row_index: int, sample_index: int) -> dict[str, Any]:
    """An earlier job's indices are renamed, as they are in the output."""
    indices, values = {"row_index": row_index, "sample_index": sample_index}, {}
    names = row.values.schema.names
    for name, column in zip(names, row.values.columns, strict=True):
        (value,) = cell_values(column, null_fields=True)
        if isinstance(value, RowError):
            raise value
        if name in indices:
            while name in indices or name in names:
                name = f"input_{name}"
        values[name] = value
    return values | indices
