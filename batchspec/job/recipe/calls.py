"""The calls that one sample has made to the engine."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from batchspec.core.completion import Completion, FinishReason, Record
from batchspec.core.errors import BatchspecError
from batchspec.core.work import Work
from batchspec.job.recipe.event_loop import RecipeLoop
from batchspec.job.recipe.seeds import Lineage

if TYPE_CHECKING:
    from batchspec.engine.call_queue import CallQueue

# After an answer, the event loop turns this often before the next one is handed over, so that the
# recipe has reacted to the first however deeply its tasks are nested.
_SETTLING_TURNS = 16
CALL_COUNTS = ("num_calls", "num_capped_calls", "cached_tokens")  # A recipe's rows add these.
_SUMMED = ("prompt_tokens", "cached_tokens", "completion_tokens", "num_steps", "num_draft_tokens")


class CallFailed(BatchspecError):
    """The engine could not answer a call. The text is an error row's: a code, then the cause."""


class TooManyCalls(BaseException):
    """A retry loop's `except Exception` must not catch this, since every later call fails too."""


class SampleCalls:
    """Hands answers over in the order in which they were asked for, not as they finish.

    So nothing that a recipe does with them can depend on the batch. Use it on the loop's thread.
    """

    def __init__(
        self, row_index: int, sample_index: int, queue: "CallQueue", loop: RecipeLoop, most: int
    ) -> None:
        self.row_index, self.sample_index, self.lineage = row_index, sample_index, Lineage()
        self._queue, self._loop, self._most = queue, loop, most
        # Each unanswered call has two futures: the engine sets the first, and the recipe awaits the
        # second.
        self._pending: deque[tuple[asyncio.Future[Completion], asyncio.Future[Completion]]] = (
            deque()
        )
        self._courier: asyncio.Task[None] | None = None
        self._asked = self._answered = self._capped = 0
        self._sums = dict.fromkeys(_SUMMED, 0)
        self._histogram: list[int] = []
        self._closed = False

    @property
    def waiting(self) -> bool:
        return bool(self._pending)

    def name(self, question: bytes) -> bytes:
        """Names the current task's next call."""
        task = asyncio.current_task()
        lineage = self._loop.lineages.get(task) if task else None
        return (lineage or self.lineage).call(question)

    @property
    def on_loop(self) -> bool:
        """Any thread may ask whether it is the loop's."""
        return self._loop.is_current

    def charge(self) -> None:
        """Counts a call towards the limit, even one that never reaches the engine."""
        if self._closed:
            raise asyncio.CancelledError
        if self._asked == self._most:
            raise TooManyCalls(f"too_many_calls: the sample needs more than {self._most:,} calls")
        self._asked += 1

    def submit(self, work: Work[None]) -> asyncio.Future[Completion]:
        self.charge()
        call = asyncio.wrap_future(self._queue.submit(replace(work, follow_up=self._answered > 0)))
        answer: asyncio.Future[Completion] = self._loop.loop.create_future()
        answer.add_done_callback(lambda _: call.cancel())
        self._pending.append((call, answer))
        if self._courier is None or self._courier.done():
            self._courier = self._loop.start(self._deliver())
        return answer

    def close(
        self, reason: FinishReason, error: str | None, values: Mapping[str, Any], nbytes: int
    ) -> Record:
        """Drops the calls that are still running, which do not count, and returns the row."""
        self._closed = True
        for _, answer in self._pending:
            answer.cancel()
        sums = self._sums
        counts = (self._answered, self._capped, sums["cached_tokens"])
        return Record(
            row_index=self.row_index,
            sample_index=self.sample_index,
            finish_reason=reason,
            error=error,
            acceptance_histogram=self._histogram,
            values={**values, **dict(zip(CALL_COUNTS, counts, strict=True))},
            nbytes=nbytes,
            prompt_tokens=sums["prompt_tokens"],
            total_tokens=sums["completion_tokens"],
            num_steps=sums["num_steps"],
            num_draft_tokens=sums["num_draft_tokens"],
        )

    async def _deliver(self) -> None:
        while self._pending:
            call, answer = self._pending[0]
            await asyncio.wait([call])
            self._pending.popleft()
            if not answer.done():
                self._count(call.result())
                answer.set_result(call.result())
            for _ in range(_SETTLING_TURNS if self._pending else 0):
                await asyncio.sleep(0)

    def _count(self, completion: Completion) -> None:
        self._answered += 1
        self._capped += completion.finish_reason == "length"
        for name in self._sums:
            self._sums[name] += getattr(completion, name)
        pairs = zip_longest(self._histogram, completion.acceptance_histogram, fillvalue=0)
        self._histogram = [ours + theirs for ours, theirs in pairs]
