"""Runs a job's steps on sampled rows until a time limit, and records what the engine did.

A few rows get a head start, and then the batch fills. The few run fast, so they show how long the
longest outputs get, and their steps show what a step costs whatever its size. The batch is never
drained: the rows that still run at the limit are recorded as far as they got.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from batchspec.core.work import Progress, Work
from batchspec.job.estimate.records import Call, Capacity, Observations, Outcome, Step
from batchspec.job.pipeline import Steps
from batchspec.output.schema import InputRow
from batchspec_kernels.attention.paging import PAGE_SIZE

if TYPE_CHECKING:  # These modules import torch.
    from batchspec.engine.loop import Loop
    from batchspec.engine.request import Request
    from batchspec.engine.schedule.step import Plan

_HEAD_START_TIME = 0.25  # The head start takes at most this share of the trial.
_USUAL_FILL = 0.9  # Admission keeps about this share of the cache in use, when memory is the limit.
_HEAD_START_SAMPLES = 16  # A large batch starts with more: an eighth of its requests.


class Trial:
    def __init__(
        self,
        loop: "Loop",
        steps: Steps,
        seconds: float,
        job_samples: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._loop, self._job_steps, self._seconds, self._clock = loop, steps, seconds, clock
        requests = loop.limits.requests
        # A job of a batch or two is best measured just as it would run.
        few = min(max(_HEAD_START_SAMPLES, requests // 8), requests // 2)
        self._head_start = few if job_samples > 2 * requests else 0
        self._outcomes: dict[tuple[int, int], Outcome] = {}
        self._open: dict[Request, Call] = {}
        self._steps: list[Step] = []
        # This is the cache's usage in each step in which memory alone kept requests waiting.
        self._fills: list[float] = []
        self._finished = 0
        self._has_more = True
        self._last_step = 0.0

    def run(
        self, source: Iterable[Work[InputRow] | None]
    ) -> Generator[Progress[InputRow], None, None]:
        """These are the job's steps, but they end at the time limit."""
        started = self._last_step = self._clock()
        self._loop.on_step = self._record
        with closing(self._job_steps(self._gated(source))) as running:
            for progress in running:
                for _, completion in progress.completions:
                    outcome = self._outcomes[completion.row_index, completion.sample_index]
                    outcome.finished, outcome.error = True, completion.error
                self._finished += len(progress.completions)
                # Finished requests are let go now and then, since each keeps its tokens in memory.
                if len(self._open) > 4 * self._loop.limits.requests:
                    self._settle(request for request in self._open if request.finish_reason)
                yield progress
                used = (self._clock() - started) / self._seconds
                nearly_all = max(self._head_start, len(self._outcomes)) * 7 / 8
                if used >= _HEAD_START_TIME or self._finished >= nearly_all:
                    self._head_start = 0
                if used >= 1:
                    break
            for request in self._loop.scheduler.waiting:
                self._call_of(request)
            self._settle(self._open)
        self._loop.on_step = None

    def observations(self) -> Observations:
        limits = self._loop.limits
        slots = limits.blocks * PAGE_SIZE * float(np.mean(self._fills or _USUAL_FILL))
        # The reader or a recipe may be too slow to fill the batch, and would be in the job too.
        fed = [step.places for step in self._steps if step.places is not None]
        requests = float(np.mean(fed[len(fed) // 2 :])) if fed else limits.requests
        capacity = Capacity(requests, limits.step_tokens, slots, limits.footprint.decoding_slots)
        return Observations(list(self._outcomes.values()), self._steps, capacity)

    def _gated(self, source: Iterable[Work[InputRow] | None]) -> Iterator[Work[InputRow] | None]:
        for work in source:
            if work is not None:
                self._outcomes |= {
                    (work.row_index, i): Outcome(work.row_index) for i in work.samples
                }
            yield work
            while 0 < self._head_start <= len(self._outcomes):
                yield None
        self._has_more = False

    def _record(self, plan: "Plan", emitted: int) -> None:
        """On a GPU the next step is already planned, so what this one did is read from `plan`."""
        now, limits = self._clock(), self._loop.limits
        for running, cached in plan.admitted:
            if (call := self._call_of(running.request, running.known)).cached is None:
                call.cached = cached
            else:
                call.recomputed += running.known - cached
        lengths = np.array([len(running.request) for running in plan.decoding], np.float64)
        chunks = zip(plan.chunks, plan.chunk_ends, strict=True)
        first_tokens = plan.sampling - len(plan.decoding)
        scheduler = self._loop.scheduler
        places = limits.requests if scheduler.waiting else len(plan.scheduled)
        scheduled = len(plan.scheduled)
        has_room = scheduled < 0.9 * limits.requests and plan.tokens < limits.step_tokens / 2
        # The cache's usage reads too low in the first batch, whose requests are all still short,
        # and in a step in which a request has just ended.
        is_steady = self._finished > 2 * scheduled and scheduler.num_running >= scheduled
        if plan.cache_full and has_room and is_steady:
            self._fills.append(1 - scheduler.cache.pool.free / limits.blocks)
        step = Step(
            seconds=now - self._last_step,
            prefill=sum(plan.chunks),
            prefill_pairs=sum(chunk * (end - chunk / 2) for chunk, end in chunks),
            decoding=len(plan.decoding),
            decoding_slots=float(limits.footprint.decoding_slots(lengths).sum()),
            decoded=max(emitted - first_tokens, 0),
            is_full=not self._head_start,
            places=places if self._has_more and not self._head_start else None,
        )
        self._steps.append(step)
        self._last_step = now

    def _call_of(self, request: "Request", known: int | None = None) -> Call:
        """Returns the request's record, which is made when it is first seen with `known` tokens."""
        if (call := self._open.get(request)) is None:
            known = len(request) if known is None else known
            end = min(len(request.prompt) + request.max_tokens, self._loop.limits.length)
            reads_prompt = request.logprobs and request.logprobs.config.prompt_logprobs
            shareable = 0 if reads_prompt else len(request.prompt) - 1
            call = self._open[request] = Call(known, end - known, bool(request.stop_ids), shareable)
            self._outcomes[request.origin].calls.append(call)
        return call

    def _settle(self, requests: Iterable["Request"]) -> None:
        for request in list(requests):
            call = self._open.pop(request)
            call.output = max(len(request) - call.prompt, 0)
            call.finish_reason = request.finish_reason
