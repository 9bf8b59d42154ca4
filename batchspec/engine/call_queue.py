"""Joins callers on other threads, who each await one completion, to the engine's one batch."""

import threading
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Protocol

from batchspec.core.completion import Completion
from batchspec.core.work import Progress, Work

Call = Future[Completion]
_IDLE_SECONDS = 0.05  # An idle engine hands control back to its driver this often.


class Batcher(Protocol):
    """What the queue needs of a `Generation`."""

    def run(self, source: Iterable[Work[Call] | None]) -> Generator[Progress[Call], None, None]: ...

    def cancel(self, tags: Container[Call]) -> None: ...


class CallQueue:
    """Any thread may submit a call or cancel it, while one thread serves them."""

    def __init__(self) -> None:
        self._follow_ups: deque[Work[Call]] = deque()
        self._others: deque[Work[Call]] = deque()
        self._unanswered: set[Call] = set()
        self._abandoned: deque[Call] = deque()  # These ended without the engine's answer.
        self._changed = threading.Event()

    @property
    def backlog(self) -> int:
        """This many calls wait for room in the engine."""
        return len(self._follow_ups) + len(self._others)

    @property
    def busy(self) -> bool:
        return bool(self._unanswered)

    def submit(self, work: Work[Any]) -> Call:
        """`work` has one sample. Cancelling the future frees its place in the batch."""
        call = Call()
        self._unanswered.add(call)
        call.add_done_callback(self._forget)
        (self._follow_ups if work.follow_up else self._others).append(replace(work, tag=call))
        self.wake()
        return call

    def wake(self) -> None:
        self._changed.set()

    def fail_all(self, error: BaseException) -> None:
        for call in self._unanswered.copy():
            with suppress(InvalidStateError):  # Its caller has just cancelled it.
                call.set_exception(error)

    def serve(
        self, batcher: Batcher, more: Callable[[], bool]
    ) -> Generator[Progress[Call], None, None]:
        """Yields once per step, or now and then while idle, for as long as `more` is true."""
        with closing(batcher.run(self._source(more))) as steps:
            for progress in steps:
                for call, completion in progress.completions:
                    self._unanswered.discard(call)  # Its caller must find the queue idle.
                    with suppress(InvalidStateError):
                        call.set_result(completion)
                if abandoned := {self._abandoned.pop() for _ in range(len(self._abandoned))}:
                    batcher.cancel(abandoned)
                self._changed.clear()
                yield progress
                if not (progress.running or self.backlog) and more():
                    self._changed.wait(_IDLE_SECONDS)

    def _source(self, more: Callable[[], bool]) -> Iterator[Work[Call] | None]:
        while more():
            if not (queue := self._follow_ups or self._others):
                yield None
            elif not (work := queue.popleft()).tag.done():
                yield work

    def _forget(self, call: Call) -> None:
        if call in self._unanswered:
            self._abandoned.append(call)
            self._unanswered.discard(call)
