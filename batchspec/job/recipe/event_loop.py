"""The thread on which a shard's recipes run, so that none of them can hold up the engine."""

import asyncio
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

from batchspec.job.recipe.seeds import Lineage

Result = TypeVar("Result")
_CLOSING_SECONDS = 1.0  # Cancelled recipes get this long for their `finally` blocks.


class Overdue(BaseException):
    """It is raised inside a recipe that has kept the thread to itself for too long."""


class RecipeLoop:
    """An event loop that knows each task's lineage, and can interrupt a task that never awaits."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.lineages: WeakKeyDictionary[asyncio.Task[Any], Lineage] = WeakKeyDictionary()
        self.loop.set_task_factory(self._new_task)
        self.loop.set_default_executor(_ThreadPerCall())
        self._thread = threading.Thread(target=self._run, name="recipes", daemon=True)
        self._closed = False
        self._beats = 0  # This count of ticks stands still while a task blocks the loop.
        self._seen: tuple[asyncio.Task[Any] | None, int] = (None, 0)
        self._seen_since = 0.0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self.loop)
        self._thread.join(2 * _CLOSING_SECONDS)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    async def tick(self, seconds: float) -> float:
        """Sleeps, and returns the time that passed. Time in which a task blocked is left out."""
        start = time.monotonic()
        await asyncio.sleep(seconds)
        self._beats += 1
        return min(time.monotonic() - start, 2 * seconds)

    def interrupt_after(self, seconds: float) -> str | None:
        """Call it often, from another thread, while some task keeps calling `tick`.

        If one task has blocked the loop for this long, it raises `Overdue` in that task and returns
        its stack. Python delivers the exception only between two bytecodes.
        """
        seen, now = (asyncio.current_task(self.loop), self._beats), time.monotonic()
        if seen != self._seen or seen[0] is None:
            self._seen, self._seen_since = seen, now
        if now - self._seen_since < seconds or (thread := self._thread.ident) is None:
            return None
        self._seen_since = now
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=4))
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(Overdue)
        )
        return stack

    def _new_task(self, loop: Any, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        parent, task = asyncio.current_task(loop), asyncio.Task(coroutine, loop=loop, **options)
        if parent is not None and (lineage := self.lineages.get(parent)):
            self.lineages[task] = lineage.child(getattr(coroutine, "__qualname__", ""))
        return task

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Starts a task that has no lineage. Call it on the loop's thread."""
        return asyncio.Task(coroutine, loop=self.loop)

    def _run(self) -> None:
        while not self._closed:
            # asyncio lets these end `run_forever`. The task that raised one still fails with it, so
            # the loop can simply go on.
            with suppress(SystemExit, KeyboardInterrupt, Overdue):
                self.loop.run_forever()
        self.loop.close()

    async def _close(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_CLOSING_SECONDS)
        self._closed = True
        self.loop.stop()


class _ThreadPerCall(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Hung tools would use up a pool, and keep Python from exiting."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
