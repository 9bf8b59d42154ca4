"""Who runs in the next step, in which row and on which pages. It touches no tensor.

Results arrive a step late, so the scheduler knows only bounds on a request's length. It reserves
pages for the upper bound. Freed rows and pages can be reused at once, because the device runs
steps in order: whatever a step in flight writes there precedes the next owner's writes.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from batchspec.cache.pages import PagePool, prefix_digests
from batchspec.core.errors import prompt_too_long
from batchspec.engine.limits import Limits
from batchspec.engine.request import Request
from batchspec.engine.schedule.forecast import Forecast, Lengths
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for
from batchspec_kernels.sampling.sample import NO_TOKEN

_SPARE_PAGES = 2  # per running request, left free at admission so that they have room to grow
# With fewer requests a step mostly waits for the weights, so a full cache is worth more than what
# preempted requests cost to prefill again.
_FORECAST_FROM = 192
_FORECAST_STEPS = 8  # that one forecast serves


@dataclass(eq=False, slots=True)
class RunningRequest:
    """One admission of a request. Late results name a seat, never a row that may be reused."""

    request: Request
    serial: int
    req_index: int
    limit: int  # the length at which it ends
    known: int  # its length when admitted; these tokens are prefilled
    prefilled: int  # of those, how many are shared or planned
    digests: list[bytes]
    pages: list[int]
    in_flight: int = 0  # steps whose tokens the host has not seen


@dataclass
class Plan:
    """One step. Decoding requests come first, and each has one uncached token."""

    decoding: list[RunningRequest] = field(default_factory=list)
    prefilling: list[RunningRequest] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)  # tokens of each prefilling request
    sampling: int = 0  # how many of the first requests get a token; only the last chunk may not
    admitted: list[tuple[RunningRequest, int]] = field(
        default_factory=list
    )  # with tokens already cached
    page_updates: list[tuple[int, int, int]] = field(default_factory=list)  # row, index, page

    @property
    def scheduled(self) -> list[RunningRequest]:
        return self.decoding + self.prefilling

    @property
    def tokens(self) -> int:
        """Without drafts."""
        return len(self.decoding) + sum(self.chunks)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.pages = PagePool(limits.pages)
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        self._limits = limits
        self._arrivals = 0  # at the end of `waiting`, added since the last plan
        self._running: dict[Request, RunningRequest] = {}  # oldest first
        self._free_indices = list(reversed(range(limits.requests)))
        self._serials = count(1)
        self._lengths = Lengths()
        self._forecast: Forecast | None = None  # made when a step needs it
        self._steps = count()
        self._most_pages = 0  # that the running requests could ever hold, sharing none

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, request: Request) -> None:
        """Queue the request, or fail it if its prompt can never run."""
        if len(request) >= self._limits.context:
            request.fail(str(prompt_too_long(f"{len(request)} tokens", self._limits.context)))
        elif len(request) >= self._limits.length:
            self._fail_for_room(request)
        else:
            self.waiting.append(request)
            self._arrivals += 1

    def remove(self, request: Request) -> None:
        if running := self._running.pop(request, None):
            self.pages.release(running.pages)
            self._most_pages -= pages_for(running.limit)
            self._lengths.record(request)
            self._free_indices.append(running.req_index)
        elif request in self.waiting:
            self.waiting.remove(request)

    def clear(self) -> None:
        """Drop every request. A planned step may never have run, so its prefixes go too."""
        self.waiting.clear()
        for request in list(self._running):
            self.remove(request)
        self.pages.forget_prefixes()

    def plan(self, max_drafts: int, drafts: float = 0) -> Plan:
        """Plan a step in which a decoding request may get `max_drafts`. The plan must be run.

        Prefill leaves room for `drafts` of them on average.
        """
        plan, preemptions = Plan(), self.preemptions
        self._sort_arrivals()
        if next(self._steps) % _FORECAST_STEPS == 0:
            self._forecast = None
        unfilled, lookahead_slots = None, self._limits.lookahead_slots if max_drafts else 0
        for running in list(self._running.values()):
            if running.request not in self._running:
                break  # preempted just now, like all after it
            if running.prefilled < running.known:
                unfilled = running
                continue
            length = len(running.request)
            if length + running.in_flight >= running.limit:
                continue  # the steps in flight are sure to finish it
            slots = min(
                length + running.in_flight * (1 + max_drafts) + lookahead_slots, running.limit - 1
            )
            if slots <= len(running.pages) * PAGE_SIZE or self._grow(
                running, pages_for(slots), plan
            ):
                running.in_flight += 1
                plan.decoding.append(running)
        plan.sampling = len(plan.decoding)
        # Attention ends sooner when its longest programs start first.
        plan.decoding.sort(key=lambda running: len(running.pages), reverse=True)

        reserved = int(len(plan.decoding) * (1 + drafts))
        room = max(self._limits.step_tokens - reserved, self._limits.min_prefill)
        if unfilled is not None:  # it is the newest, so nothing was preempted after it was seen
            room -= self._prefill(unfilled, room, plan)
        while room and self.preemptions == preemptions and (admitted := self._admit(plan)):
            room -= self._prefill(admitted, room, plan)
        return plan

    def record(self, running: RunningRequest, tokens: list[int], drafted: int) -> bool:
        """Apply a step's result. False if the request has since finished or been preempted."""
        request = running.request
        if self._running.get(request) is not running:
            return False
        running.in_flight -= 1
        overflowed = tokens[-1] == NO_TOKEN
        if len(tokens) > overflowed:
            request.extend(tokens[:-1] if overflowed else tokens, drafted)
        if request.finish_reason is None:
            if overflowed:
                request.fail_to_draw()
            elif len(request) < running.limit:
                return True
            elif len(request.output) == request.max_tokens or len(request) == self._limits.context:
                request.finish_reason = "length"
            else:  # "length" would make the text depend on the cache's size
                self._fail_for_room(request)
        self.remove(request)
        return True

    def _sort_arrivals(self) -> None:
        """Those that may run longest start first, which shortens the tail. None waits for long."""
        arrivals = [self.waiting.pop() for _ in range(min(self._arrivals, len(self.waiting)))]
        arrivals.sort(key=lambda request: request.max_tokens)  # equals stay newest first
        self.waiting.extend(reversed(arrivals))
        self._arrivals = 0

    def _fail_for_room(self, request: Request) -> None:
        request.fail(
            f"kv_cache_too_small: the request needs more than the {self._limits.length - 1} "
            "tokens that the KV cache holds; raise engine.kv_cache_tokens"
        )

    def _grow(self, running: RunningRequest, pages: int, plan: Plan) -> bool:
        """Preempt the newest requests until the pages fit. False if `running` went too."""
        while self.pages.free < pages - len(running.pages):
            newest = next(reversed(self._running))
            self.remove(newest)  # it keeps its output, and is prefilled again later
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is running.request:
                return False
        while len(running.pages) < pages:
            running.pages.append(self.pages.allocate())
            plan.page_updates.append((running.req_index, len(running.pages) - 1, running.pages[-1]))
        return True

    def _admit(self, plan: Plan) -> RunningRequest | None:
        spare = self.pages.free - _SPARE_PAGES * len(self._running)
        if not self.waiting or not self._free_indices or spare <= 0:
            return None
        request = self.waiting[0]
        known = len(request)
        digests = prefix_digests(request.prompt + request.output, self._limits.lookahead)
        shared = self.pages.match(digests[: request.shareable // PAGE_SIZE])
        fresh = pages_for(known) - len(shared)
        cost = fresh + self.pages.cost_of_sharing(shared)
        limit = min(len(request.prompt) + request.max_tokens, self._limits.length)
        if cost > spare or not self._will_fit(request, cost, limit):
            return None
        self.waiting.popleft()
        self._most_pages += pages_for(limit)
        self.pages.share(shared)
        running = self._running[request] = RunningRequest(
            request=request,
            serial=next(self._serials),
            req_index=self._free_indices.pop(),
            limit=limit,
            known=known,
            prefilled=len(shared) * PAGE_SIZE,
            digests=digests,
            pages=shared + [self.pages.allocate() for _ in range(fresh)],
        )
        plan.admitted.append((running, running.prefilled))
        plan.page_updates += [
            (running.req_index, index, page) for index, page in enumerate(running.pages)
        ]
        return running

    def _will_fit(self, request: Request, pages: int, limit: int) -> bool:
        total = self.pages.total
        if len(self._running) < _FORECAST_FROM or self._most_pages + pages_for(limit) <= total:
            return True
        if self._forecast is None:
            used = (total - self.pages.free) * PAGE_SIZE
            self._forecast = Forecast(self._lengths, list(self._running), used, self._limits.length)
        return self._forecast.admit(request, pages * PAGE_SIZE, total * PAGE_SIZE)

    def _prefill(self, running: RunningRequest, room: int, plan: Plan) -> int:
        chunk = min(room, running.known - running.prefilled)
        # Each layer writes the whole batch's KV before it attends, so a request later in this very
        # step can share these pages. That is how the samples of one prompt prefill it once.
        full = min((running.prefilled + chunk) // PAGE_SIZE, len(running.digests))
        for index in range(running.prefilled // PAGE_SIZE, full):
            self.pages.publish(running.pages[index], running.digests[index])
        running.prefilled += chunk
        plan.prefilling.append(running)
        plan.chunks.append(chunk)
        if running.prefilled == running.known:
            running.in_flight += 1
            plan.sampling += 1
        return chunk
