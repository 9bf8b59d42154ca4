"""Decides who runs in the next step, and who is admitted or preempted. It touches no tensor.

Results arrive a step late, so the scheduler knows only bounds on a request's length. It reserves
pages for the upper bound, and publishes and frees them by the lower one.
"""

import math
from collections import deque
from itertools import count, islice

from batchspec.cache.manager import CacheManager, PrefixHit
from batchspec.core.errors import prompt_too_long
from batchspec.engine.limits import Limits
from batchspec.engine.request import Request
from batchspec.engine.schedule.forecast import Forecast, OutputLengths
from batchspec.engine.schedule.prefixes import PrefixGrouper
from batchspec.engine.schedule.snapshots import snapshot_positions
from batchspec.engine.schedule.step import Plan, RunningRequest
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.sampling.sample import NO_TOKEN

_SPARE_PAGES = 2  # Admission leaves this many free for each running request to grow into.
# From this many requests on, admission always follows the forecast. With fewer, the last rows of a
# job start as soon as they fit, since they would otherwise run in a small batch at the end.
_FORECAST_FROM = 192
_FEWEST_FORECAST = 8  # So few requests mostly wait for the weights, and want a full cache.
_FORECAST_STEPS = 8  # One forecast serves this many steps.
_UPCOMING = 32  # A new request looks among this many waiting ones for prefixes that they share.
_MOST_DEFERRED = 512  # In one step, this many requests may be passed over to wait for a snapshot.


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.cache = CacheManager(limits.cache, limits.blocks, limits.lookahead)
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        self._limits = limits
        self._arrivals = 0  # This many at the end of `waiting` were added since the last plan.
        self._running: dict[Request, RunningRequest] = {}  # The oldest comes first.
        self._free_indices = list(reversed(range(limits.requests)))
        self._serials = count(1)
        self._lengths = OutputLengths()
        self._forecast: Forecast | None = None  # It is made when a step needs it.
        self._steps = count()
        self._grouper = PrefixGrouper() if limits.shares_prefixes else None
        self._most_blocks = 0  # that the running requests could ever hold, if they shared none

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def requests(self) -> list[Request]:
        """The unfinished requests: those that run, the oldest first, and then those that wait."""
        return [*self._running, *self.waiting]

    def add(self, request: Request) -> None:
        """Queues the request, or fails it if its prompt can never run."""
        context = self._limits.context
        if len(request) >= context:
            request.fail(str(prompt_too_long(f"{len(request)} tokens", context)))
        elif len(request) >= self._limits.length:
            self._fail_for_room(request)
        else:
            request.max_tokens = min(request.max_tokens, context)  # A row may ask for any number.
            if request.urgent:
                self.waiting.appendleft(request)
            else:
                self.waiting.append(request)
                self._arrivals += 1

    def remove(self, request: Request) -> None:
        if running := self._running.pop(request, None):
            if running.prefilled == running.known:
                self._publish(running, len(request) - 1)
            self.cache.free(running.allocation)
            self._most_blocks -= self._limits.footprint.blocks(running.limit)
            self._lengths.record(request)
            self._free_indices.append(running.req_index)
        elif request in self.waiting:
            self.waiting.remove(request)

    def clear(self) -> None:
        """Drops every request. A planned step may never have run, so the prefixes go too."""
        self.waiting.clear()
        for request in list(self._running):
            self.remove(request)
        self.cache.take_updates()
        self.cache.pool.forget_prefixes()

    def plan(self, max_drafts: int, reserved_drafts: float = 0) -> Plan:
        """Plans a step in which a decoding request may get `max_drafts`. The plan must be run.

        Prefill leaves room for `reserved_drafts` for each decoding request.
        """
        plan, preemptions = Plan(), self.preemptions
        self._sort_arrivals()
        if next(self._steps) % _FORECAST_STEPS == 0:
            self._forecast = None
        unfilled = self._plan_decoding(plan, max_drafts)
        reserved = int(len(plan.decoding) * (1 + reserved_drafts))
        token_budget = max(self._limits.step_tokens - reserved, self._limits.min_prefill)
        admitting = self.preemptions == preemptions
        plan.cache_full = not admitting
        deferred: list[Request] = []
        while token_budget and (running := unfilled or (admitting and self._admit(plan, deferred))):
            token_budget, unfilled = token_budget - self._prefill(running, token_budget, plan), None
            if running.prefilled < running.known:
                break
        self.waiting.extendleft(reversed(deferred))
        plan.cache_updates = self.cache.take_updates()
        return plan

    def record(self, running: RunningRequest, tokens: list[int], drafted: int) -> bool:
        """Applies a step's result. Returns False if the request ended or was preempted since."""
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
            else:  # To call this "length" would make the text depend on the cache's size.
                self._fail_for_room(request)
        self.remove(request)
        return True

    def _sort_arrivals(self) -> None:
        """Those that may run longest start first, which shortens the tail. None waits for long."""
        arrivals = [self.waiting.pop() for _ in range(min(self._arrivals, len(self.waiting)))]
        arrivals.sort(key=lambda request: request.max_tokens)  # Equals stay newest first.
        self.waiting.extend(reversed(arrivals))
        self._arrivals = 0

    def _fail_for_room(self, request: Request) -> None:
        request.fail(
            f"kv_cache_too_small: the request needs more than the {self._limits.length - 1} "
            "tokens that the KV cache holds; raise engine.kv_cache_tokens"
        )

    def _plan_decoding(self, plan: Plan, max_drafts: int) -> RunningRequest | None:
        """Returns the request that is part-way through its prefill, which is always the newest."""
        unfilled, ahead = None, self._limits.lookahead_slots if max_drafts else 0
        for running in list(self._running.values()):
            if running.request not in self._running:
                break  # It was preempted just now, like all after it.
            if running.prefilled < running.known:
                unfilled = running
                continue
            length = len(running.request)
            if length + running.in_flight >= running.limit:
                continue  # The steps in flight are sure to finish it.
            slots = min(length + running.in_flight * (1 + max_drafts) + ahead, running.limit - 1)
            if slots <= running.allocation.slots or self._grow(running, slots):
                running.in_flight += 1
                plan.decoding.append(running)
        plan.sampling = len(plan.decoding)
        # Attention ends sooner when its longest programs start first.
        plan.decoding.sort(key=lambda running: running.allocation.slots, reverse=True)
        if self._grouper:
            plan.groups = self._grouper.arrange(plan.decoding)
        return unfilled

    def _grow(self, running: RunningRequest, slots: int) -> bool:
        """Preempts the newest requests until the slots fit. Returns False if `running` went too."""
        cached = len(running.request) - 1
        self._publish(running, cached)
        self.cache.slide(running.allocation, cached)
        while not self.cache.reserve(running.allocation, slots):
            newest = next(reversed(self._running))
            self.remove(newest)  # It keeps its output, and is prefilled again later.
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is running.request:
                return False
        return True

    def _publish(self, running: RunningRequest, cached: int) -> None:
        hashes = running.request.page_hashes(self._limits.lookahead)
        self.cache.publish(running.allocation, hashes, cached)

    def _next_ready(self, deferred: list[Request]) -> PrefixHit | None:
        """Defers the requests whose prefix is ready only after this step. Returns the next hit."""
        while self.waiting and len(deferred) < _MOST_DEFERRED:
            request = self.waiting[0]
            hashes = request.page_hashes(self._limits.lookahead)
            if (hit := self.cache.find_prefix(hashes, request.shareable)).ready:
                return hit
            deferred.append(self.waiting.popleft())
        return None

    def _admit(self, plan: Plan, deferred: list[Request]) -> RunningRequest | None:
        limits, layout = self._limits, self._limits.cache
        spare = self.cache.pool.free - _SPARE_PAGES * layout.tables * len(self._running)
        spare -= layout.state_blocks  # A request reads a snapshot or writes one.
        if self.waiting and spare <= 0:
            plan.cache_full = True
            return None
        if not self._free_indices or not (hit := self._next_ready(deferred)):
            return None
        request = self.waiting[0]
        cost = limits.footprint.blocks(len(request)) - hit.blocks_in_use
        limit = min(len(request.prompt) + request.max_tokens, limits.length)
        if cost > spare or not self._will_fit(request, hit.blocks_in_use, limit):
            plan.cache_full = True
            return None
        self.waiting.popleft()
        if request.cached_tokens is None:
            request.cached_tokens = hit.tokens
        self._most_blocks += limits.footprint.blocks(limit)
        req_index, snapshots = self._free_indices.pop(), []
        if layout.state_blocks:
            upcoming = islice(self.waiting, _UPCOMING)
            snapshots = snapshot_positions(request, hit, upcoming, limits.lookahead)
        running = self._running[request] = RunningRequest(
            request=request,
            serial=next(self._serials),
            req_index=req_index,
            limit=limit,
            known=len(request),
            prefilled=hit.tokens,
            allocation=self.cache.admit(req_index, hit),
            snapshots=snapshots,
        )
        plan.admitted.append((running, hit.tokens))
        return running

    def _will_fit(self, request: Request, shared_blocks: int, limit: int) -> bool:
        pool, footprint = self.cache.pool, self._limits.footprint
        sure = self._most_blocks + footprint.blocks(limit) <= pool.total
        requests, capacity = len(self._running), pool.total * PAGE_SIZE
        if sure:
            return True
        if requests < _FORECAST_FROM:
            among_last = 4 * len(self.waiting) < requests and not request.output
            if among_last or requests < _FEWEST_FORECAST:
                return True
            if request.stop_ids:  # The sum of few lengths strays far from its expected value.
                capacity -= int(capacity / math.sqrt(requests))
        if self._forecast is None:
            used, running = (pool.total - pool.free) * PAGE_SIZE, list(self._running)
            self._forecast = Forecast(self._lengths, footprint, running, used, self._limits.length)
        return self._forecast.admit(request, shared_blocks * PAGE_SIZE, capacity)

    def _prefill(self, running: RunningRequest, token_budget: int, plan: Plan) -> int:
        """Returns the chunk's tokens, or 0 if it must wait for decoding requests to free pages."""
        chunk = min(token_budget, running.known - running.prefilled)
        due = [position for position in running.snapshots if position <= running.prefilled + chunk]
        if len(due) > 1:  # A request writes at most one snapshot in a step.
            chunk = due[0] - running.prefilled
        self.cache.slide(running.allocation, running.prefilled)
        if not self.cache.reserve(running.allocation, running.prefilled + chunk):
            return 0
        running.prefilled += chunk
        # Each layer writes the whole batch's KV before it attends, so a request later in this very
        # step can share these pages. That is how the samples of one prompt prefill it once.
        self._publish(running, running.prefilled)
        if due:
            hashes = running.request.page_hashes(self._limits.lookahead)
            self.cache.snapshot(running.allocation, hashes, running.snapshots.pop(0))
        plan.prefilling.append(running)
        plan.chunks.append(chunk)
        plan.chunk_ends.append(running.prefilled)
        if running.prefilled == running.known:
            running.in_flight += 1
            plan.sampling += 1
        return chunk
