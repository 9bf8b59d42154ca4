"""The real scheduler over a device that is only a clock, for jobs larger than a test can run."""

import random
from dataclasses import dataclass

import torch

from batchspec.cache.layout import CacheLayout
from batchspec.cache.spec import KVSpec
from batchspec.core.completion import Completion
from batchspec.core.work import Progress
from batchspec.engine.limits import Limits
from batchspec.engine.request import Request
from batchspec.engine.schedule.scheduler import Scheduler

EOS = 0


@dataclass(frozen=True)
class Script:
    """A work's tag: for each sample, the natural lengths of its calls, which run in turn."""

    lengths: list[list[int]]
    max_tokens: int


class SimulatedEngine:
    """It stands for the loop and for a job's steps. Its steps' cost is not linear in their work."""

    def __init__(self, requests=32, cache_tokens=2**16, most_running=10**9, warm_up=0.0, lag=0):
        """With a lag of 1, a step is reported only after the next is planned, as on a GPU."""
        layout = CacheLayout.of([KVSpec(1, 2, torch.float32, 0)])
        sizes = {"requests": requests, "blocks": cache_tokens // 16, "step_tokens": 512}
        self.limits = Limits(cache=layout, context=4096, max_drafts=0, fixed_drafts=0, **sizes)
        self.scheduler, self.on_step = Scheduler(self.limits), None
        self.now, self.tokens = 0.0, 0
        self._most_running, self._warm_up, self._rng = most_running, warm_up, random.Random(0)
        self._open, self._lag, self._unreported = {}, lag, []

    def clock(self):
        return self.now

    def run(self, source):
        samples = (s for w in source for s in ([(w, i) for i in w.samples] if w else [None]))
        reading = True
        while reading or self._open:
            done = []
            while reading and len(self._open) < min(self.limits.requests, self._most_running):
                if not (sample := next(samples, False)):
                    reading = sample is None
                    break
                if isinstance(sample[0].prompt, Exception):
                    done.append(self._result(*sample, "error", str(sample[0].prompt)))
                else:
                    self._add(*sample, 0, sample[0].prompt)
            for request in self._step():
                work, index, call = self._open.pop(request)
                if call + 1 < len(work.tag.lengths[index]):
                    self._add(work, index, call + 1, request.prompt + request.output)
                else:
                    done.append(self._result(work, index, request.finish_reason))
            yield Progress(done, 0, len(self._open))

    def _add(self, work, index, call, prompt):
        own = {"origin": (work.row_index, index), "urgent": call > 0}
        request = Request(prompt, work.tag.max_tokens, 0, (0, 0, 1, 0), frozenset([EOS]), **own)
        self._open[request] = work, index, call
        self.scheduler.add(request)

    def _result(self, work, index, reason, error=None):
        ids = {"row_index": work.row_index, "sample_index": index}
        return None, Completion(**ids, finish_reason=reason, error=error)

    def _step(self):
        plan = self.scheduler.plan(0)
        if not plan.tokens:
            return []
        context = sum(len(running.request) for running in plan.decoding)
        weights, arithmetic = 0.004, 1e-4 * plan.tokens
        seconds = (weights**2 + arithmetic**2) ** 0.5 + 0.002 + 1e-6 * context
        self.now += seconds * self._rng.uniform(0.9, 1.1) + self._warm_up
        self._warm_up, self.tokens = 0.0, self.tokens + plan.sampling
        for running in plan.scheduled[: plan.sampling]:
            work, index, call = self._open[running.request]
            is_last = len(running.request.output) + 1 == work.tag.lengths[index][call]
            self.scheduler.record(running, [EOS if is_last else 1 + index], 0)
        self._unreported.append(plan)
        if len(self._unreported) > self._lag:
            reported = self._unreported.pop(0)
            if self.on_step:
                self.on_step(reported, reported.sampling)
        return [running.request for running in plan.scheduled if running.request.finish_reason]
