"""Drives the engine from a thread of its own, for callers in any event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchspec.core.completion import Completion
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.core.work import Work
from batchspec.engine.call_queue import Call, CallQueue
from batchspec.engine.generation import Generation
from batchspec.engine.runtime import Runtime


class BackgroundDriver:
    """Its thread uses the runtime only while a call is unanswered, and for a step or two after."""

    def __init__(self, runtime: Runtime) -> None:
        self.queue, self._runtime = CallQueue(), runtime
        self._thread = ThreadPoolExecutor(1, "batchspec")

    async def run(self, work: Sequence[Work[Any]]) -> list[Completion]:
        """Each item has one sample and its own settings."""
        calls = [self.queue.submit(item) for item in work]
        self._thread.submit(self._serve)
        return await asyncio.gather(*map(asyncio.wrap_future, calls))

    def settle(self) -> None:
        """Once no call is unanswered, waits until the thread has let go of the runtime."""
        self._thread.submit(int).result()

    def _serve(self) -> None:
        try:
            if self.queue.busy:
                generation = Generation[Call](self._runtime, Sampling(), LogprobsConfig())
                for _ in self.queue.serve(generation, more=lambda: self.queue.busy):
                    pass
        except BaseException as error:
            self.queue.fail_all(error)
