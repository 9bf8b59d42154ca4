"""The one loop: plan a step, launch it, then read the results of the step before."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from batchspec.cache.spec import KVSpec
from batchspec.core.errors import BatchspecError
from batchspec.device.choice import on_device
from batchspec.drafters.protocol import Drafter, needs_of
from batchspec.engine.limits import Settings, choose_limits
from batchspec.engine.request import Request
from batchspec.engine.schedule.budget import (
    AutoBudget,
    DraftPlan,
    FixedBudget,
    StepCosts,
    StepShape,
)
from batchspec.engine.schedule.scheduler import Scheduler
from batchspec.engine.schedule.step import Plan
from batchspec.engine.worker.features import PLAIN, SamplingFeatures
from batchspec.engine.worker.ranks import Ranks
from batchspec.engine.worker.runner import Launched, Runner
from batchspec.models.protocol import Model


@dataclass(frozen=True)
class StepRecord:
    advanced: list[Request]  # requests that got tokens or failed, finished or not
    tokens: int  # emitted, before any cut


@dataclass(frozen=True)
class _InFlight:
    plan: Plan
    shape: StepShape
    drafting: DraftPlan
    launched: Launched


def _check_trees(target: Model, drafter: Drafter) -> None:
    for state in target.states:
        if not isinstance(state, KVSpec):
            raise BatchspecError(
                f"{target.spec.name} has recurrent layers, which verify chains and no draft trees; "
                "leave drafter.top_k at 1"
            )
        if 0 < state.window <= drafter.max_drafts:
            raise BatchspecError("a draft tree must be smaller than the model's sliding window")


class Loop:
    """A target, at most one drafter, and the KV cache and graphs that were built for the two."""

    def __init__(
        self,
        target: Model,
        drafter: Drafter | None,
        fixed_drafts: bool,
        settings: Settings,
        ranks: Ranks | None = None,
    ) -> None:
        if drafter and drafter.branches:
            _check_trees(target, drafter)
        self._device, self._ranks = target.device, ranks or Ranks()
        self._target, self._fixed_drafts, self._settings = target, fixed_drafts, settings
        on_gpu = self._device.type == "cuda"
        syncs = target.syncs or needs_of(drafter).syncs
        self.graphs = on_gpu and not syncs if settings.graphs is None else settings.graphs
        self._lag = int(on_gpu if settings.overlap is None else settings.overlap)
        self._in_flight: deque[_InFlight] = deque()
        # This is told of each step that has ended, and of the tokens that it emitted.
        self.on_step: Callable[[Plan, int], None] | None = None
        # This is told what each step did, and its seconds on the device.
        self.on_timed: Callable[[StepShape, DraftPlan, StepRecord, float], None] | None = None
        self._speculating = drafter is not None
        self._plain = True  # No request since the loop was last idle has a sampling feature.
        self._build(drafter, min_length=0)

    def _build(self, drafter: Drafter | None, min_length: int) -> None:
        free = self._ranks.release()
        limits = choose_limits(self._settings, self._target, drafter, self._fixed_drafts, free)
        if limits.length < min_length:
            raise BatchspecError(f"the KV cache would no longer hold {min_length:,} tokens")
        self._budget: FixedBudget | AutoBudget = FixedBudget(0, 0)
        self.costs: StepCosts | None = None  # They are measured for an automatic budget.
        with self._on_device(), self._ranks.guard(is_step=False):
            runner = Runner(self._target, drafter, limits, self.graphs, self._ranks)
            if drafter and self._fixed_drafts:
                self._budget = FixedBudget(drafter.max_drafts, drafter.depths[-1])
            elif drafter:
                self.costs, capacity = runner.measure_costs(), runner.capacity
                self._budget = AutoBudget(drafter.max_drafts, drafter.depths, self.costs, capacity)
        self._runner, self.drafter = runner, drafter
        self.limits, self.scheduler = limits, Scheduler(limits)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.num_running or self.scheduler.waiting or self._in_flight)

    @property
    def wanted(self) -> int:
        """The next step could admit this many more requests."""
        return self.limits.requests - self.scheduler.num_running - len(self.scheduler.waiting)

    def add(self, request: Request) -> None:
        """A request that can never run is failed at once, and appears in no record."""
        plain = not (request.penalties or request.grammar or request.logprobs)
        self._plain = plain and (self._plain or not self.busy)
        self.scheduler.add(request)

    def step(self) -> StepRecord:
        with self._ranks.guard():
            return self._step()

    def _step(self) -> StepRecord:
        drafts = (
            (self.limits.max_drafts, self._budget.reserved_drafts)
            if self._speculating
            else (0, 0.0)
        )
        plan = self.scheduler.plan(*drafts)
        record = None
        if plan.tokens:
            shape = StepShape(len(plan.decoding), plan.sampling, plan.tokens)
            drafting = self._budget.choose(shape) if self._speculating else DraftPlan()
            features = PLAIN if self._plain else SamplingFeatures.of(plan)
            with self._on_device():
                started = self._runner.start(plan, drafting, features)
                if features.mask_words and self._in_flight:  # The masks depend on its tokens.
                    record = self._collect(self._in_flight.popleft())
                launched = self._runner.finish(started, self._speculating)
            self._in_flight.append(_InFlight(plan, shape, drafting, launched))
        if len(self._in_flight) > (self._lag if plan.tokens else 0):
            return self._collect(self._in_flight.popleft())
        return record or StepRecord([], 0)

    def finish(self, request: Request, at_token: int) -> None:
        """Stops a request after `at_token` output tokens, even one that has already ended later."""
        unfinished = request.finish_reason is None
        request.stop(at_token)
        if unfinished:
            self.scheduler.remove(request)

    def force(self, request: Request, at_token: int, tokens: Sequence[int]) -> None:
        """Replaces a request's output from `at_token` on, and lets it go on after the new tokens.

        It is admitted again, like a preempted request, and finds its pages in the prefix cache.
        """
        del request.output[at_token:]
        self.scheduler.remove(request)
        request.force(tokens)
        request.urgent = True
        self.add(request)

    def abort(self) -> None:
        """Drops every request."""
        self._in_flight.clear()
        self.scheduler.clear()

    def close(self) -> None:
        """Frees the cache and the graphs. The loop cannot step again."""
        vars(self).pop("_runner", None)

    def set_speculating(self, speculating: bool) -> None:
        """Pauses or resumes the drafter that the loop was built with, while no request runs."""
        assert not self.busy and (self.limits.max_drafts or not speculating)
        if speculating != self._speculating:
            # Pages written without the drafter lack its KV, and those of trees differ by rounding.
            self.scheduler.cache.pool.forget_prefixes()
        self._speculating = speculating

    def synchronize(self) -> None:
        """Waits for the steps in flight, in the one way that notices if another rank hangs."""
        for step in self._in_flight:
            with self._ranks.guard():
                step.launched.wait()

    def release(self) -> None:
        """Frees the KV cache and the graphs, between steps. No step can run until `rebuild`."""
        self.synchronize()
        self._in_flight.clear()  # Their tokens are drawn again, as after a preemption.
        self.close()
        gc.collect()
        torch.cuda.empty_cache()

    def rebuild(self, drafter: Drafter, min_length: int = 0) -> None:
        """Follows `release`, with a cache in the memory that is free now, and a drafter of chains.

        Every request goes on as if it had been preempted. If this fails, it can be called again.
        """
        requests = self.scheduler.requests
        self._build(drafter, min_length)
        self.scheduler.waiting.extend(requests)

    def _collect(self, step: _InFlight) -> StepRecord:
        report, measured = step.launched.wait()
        if self._speculating:
            self._budget.learn(step.shape, step.drafting, measured)
        advanced, emitted = [], 0
        for running, line in zip(step.plan.scheduled, report, strict=False):
            count, drafted = line[0], line[1]
            if count and self.scheduler.record(running, line[2 : 2 + count], drafted):
                advanced.append(running.request)
                emitted += count
        for collected in step.launched.logprobs:
            collected.deliver(set(advanced))
        if self.on_step:
            self.on_step(step.plan, emitted)
        record = StepRecord(advanced, emitted)
        if self.on_timed:
            seconds = measured.draft_seconds + measured.target_seconds
            self.on_timed(step.shape, step.drafting, record, seconds)
        return record

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        device = self._device
        with on_device(device), torch.inference_mode(), torch.autocast(device.type, enabled=False):
            yield
