"""A shard's three threads: one reads and tokenizes, one drives the engine, and one writes.

The writer is the main thread, where signals arrive. So finished rows are committed on time and on
a signal, however long a step or a read takes.
"""

import gc
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from queue import Empty, Full, Queue
from typing import Generic, Protocol, TypeVar

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, Incomplete, error_code
from batchspec.core.work import Progress, Work
from batchspec.job.interrupts import on_signal
from batchspec.job.progress import Meter
from batchspec.output.schema import InputRow

Item = TypeVar("Item")
Steps = Callable[[Iterable[Work[InputRow] | None]], Generator[Progress[InputRow], None, None]]

_POLL_SECONDS = 0.1
_READ_AHEAD_BATCHES = 32
_WRITE_BEHIND_STEPS = 4096
# The engine gives up the GIL in every PyTorch call. At Python's default of 5 ms, a busy reader or
# writer would make it wait that long to get it back, dozens of times a step.
_SWITCH_SECONDS = 1e-4
# The guard waits for this many rows, so a bad patch at the start does not stop a good job.
EVIDENCE_ROWS = 200
_FEWEST_ROWS = 20  # A smaller job is never stopped: its error rows are easy to read.


class Writer(Protocol):
    """Takes a shard's results, as `PartWriter` does."""

    @property
    def seconds_left(self) -> float: ...

    def count_step(self, progress: Progress[InputRow]) -> None: ...

    def add(self, row: InputRow, completion: Completion) -> None: ...

    def commit(self) -> None: ...


class ErrorGuard:
    """Stops a job whose rows nearly all fail, before it fills a cluster's queue with errors."""

    def __init__(
        self, max_rate: float, job_rows: int, samples: int = 1, rows: int = 0, errors: int = 0
    ) -> None:
        """`job_rows` counts input rows; `rows` and `errors` the shard's committed output rows."""
        self._max_rate, self._rows, self._errors = max_rate, rows, errors
        self._enough = samples * max(_FEWEST_ROWS, min(EVIDENCE_ROWS, job_rows))
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def check(self, outcomes: Iterable[tuple[int, str | None]], running: int = 0) -> None:
        """Count finished rows, each a row index and its error, and raise if too many fail.

        Running rows count as good: errors come at once, while completions take many steps.
        """
        for row, error in outcomes:
            self._rows += 1
            if error is not None:
                code = error_code(error)
                self._errors += 1
                self._causes[code] += 1
                self._examples.setdefault(code, f"row {row}: {error}")
        seen = self._rows + running
        if self._causes and seen >= self._enough and self._errors > self._max_rate * seen:
            code, _ = self._causes.most_common(1)[0]
            raise BatchspecError(
                f"stopped early, because {self._errors:,} of the first {seen:,} rows fail, most "
                f"like {self._examples[code]}. To write them as error rows anyway, set "
                "output.max_error_rate=1."
            )


class _Ended(Exception):
    """The producer has no more items."""


class _Producer(Generic[Item]):
    """Runs an iterator in a thread. Its error, if any, is raised in the consumer, in order."""

    def __init__(self, items: Iterable[Item], ahead: int, stop: threading.Event) -> None:
        self._queue: Queue[tuple[Item] | BaseException] = Queue(ahead)
        self._stop = stop
        threading.Thread(target=self._produce, args=(items,), daemon=True).start()

    def get(self, timeout: float) -> Item | None:
        """The next item, or None if none came in time."""
        try:
            entry = self._queue.get(timeout=max(0, timeout))
        except Empty:
            return None
        if isinstance(entry, BaseException):
            raise entry
        return entry[0]

    def backlog(self) -> int:
        return self._queue.qsize()

    def _produce(self, items: Iterable[Item]) -> None:
        try:
            for item in items:
                if not self._put((item,)):
                    return
            raise _Ended
        except BaseException as error:
            self._put(error)

    def _put(self, entry: tuple[Item] | BaseException) -> bool:
        while not self._stop.is_set():
            with suppress(Full):
                self._queue.put(entry, timeout=_POLL_SECONDS)
                return True
        return False


def run_pipeline(
    feed: Iterable[list[Work[InputRow]]],
    steps: Steps,
    writer: Writer,
    meter: Meter,
    guard: ErrorGuard,
) -> None:
    """Returns when every row is committed. If it ends early, it commits the finished rows."""
    stop = threading.Event()
    received: list[signal.Signals] = []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection over torch's and transformers' objects would stall many steps.
    try:
        with on_signal(received.append):
            results = _until_signal(_drive(feed, steps, stop), received)
            engine = _Producer(results, _WRITE_BEHIND_STEPS, stop)
            failure = _write(engine, writer, meter, guard, received)
            stop.set()
            writer.commit()
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        gc.unfreeze()
    if failure is not None:
        raise failure


def _write(
    engine: _Producer[Progress[InputRow]],
    writer: Writer,
    meter: Meter,
    guard: ErrorGuard,
    received: list[signal.Signals],
) -> BaseException | None:
    """Write the engine's results, and return the exception that stopped it early, if any.

    Errors of the writer and of the guard are raised instead.
    """
    steps_left = None  # After a signal, only the steps that had already ended are written.
    while steps_left != 0:
        try:
            progress = engine.get(min(_POLL_SECONDS, writer.seconds_left))
        except _Ended:
            return None
        except BaseException as failure:
            return failure
        if progress is not None:
            completions = [completion for _, completion in progress.completions]
            meter.update(completions, progress.tokens, progress.running)
            writer.count_step(progress)
            guard.check(((c.row_index, c.error) for c in completions), progress.running)
            for row, completion in progress.completions:
                writer.add(row, completion)
        if received:
            steps_left = engine.backlog() if steps_left is None else steps_left - 1
        elif writer.seconds_left <= 0:
            writer.commit()
    return Incomplete(f"stopped by {received[0].name}")


def _until_signal(items: Iterator[Item], received: list[signal.Signals]) -> Iterator[Item]:
    """Drops the steps that end after a stop signal, even while the writer is busy committing.

    The same signal may have killed a recipe's subprocess, so their rows cannot be trusted.
    """
    for item in items:
        if received:
            raise Incomplete(f"stopped by {received[0].name}")
        yield item


def _drive(
    feed: Iterable[list[Work[InputRow]]], steps: Steps, stop: threading.Event
) -> Iterator[Progress[InputRow]]:
    reader = _Producer(feed, _READ_AHEAD_BATCHES, stop)
    idle = True
    failures: list[Exception] = []

    def work() -> Iterator[Work[InputRow] | None]:
        try:
            while True:  # a busy engine never waits for the reader
                batch = reader.get(_POLL_SECONDS if idle else 0)
                yield from [None] if batch is None else batch
        except _Ended:
            return
        except Exception as failure:  # the rows read before it are still worth finishing
            failures.append(failure)

    with closing(steps(work())) as running:
        for progress in running:
            idle = not progress.running
            yield progress
    if failures:
        raise failures[0]
