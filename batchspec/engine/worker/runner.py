"""The device's half of a step: draft, lay out, forward, verify, commit.

It never waits, except for the nodes that a grammar must see.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.device.graph_runner import Event, GraphRunner
from batchspec.device.padding import padded_rows, padded_sizes
from batchspec.device.transfer import download
from batchspec.drafters.protocol import DraftContext, Drafter, needs_of
from batchspec.engine.limits import Limits
from batchspec.engine.logits.logprobs import NodeLogprobs, PromptLogprobs
from batchspec.engine.schedule.budget import Drafting, Measured, StepCosts
from batchspec.engine.schedule.scheduler import Plan
from batchspec.engine.worker.features import PLAIN, SamplingFeatures
from batchspec.engine.worker.inputs import InputBuffers
from batchspec.engine.worker.request_store import RequestStore
from batchspec.engine.worker.selection import DraftSelector
from batchspec.engine.worker.target import TargetPass
from batchspec.engine.worker.verifier import Verifier
from batchspec.models.protocol import Model, new_cache

_CPU_TIMED_SIZES = (1, 4, 16, 64)  # beyond these, time is proportional to tokens
_WARM_STEPS = 4


@dataclass(frozen=True)
class Started:
    """A step that is queued up to the end of its forward pass."""

    plan: Plan
    drafting: Drafting
    features: SamplingFeatures
    events: tuple[Event, Event]  # its start, the end of drafting


@dataclass(frozen=True)
class Launched:
    """A step in flight."""

    events: tuple[Event, Event, Event]  # its start, the end of drafting, its end
    report: Tensor  # on the host, valid after the end
    proposed: Tensor
    scores: list[NodeLogprobs | PromptLogprobs]

    def wait(self) -> tuple[list[list[int]], Measured]:
        """Per sampling request [tokens emitted, drafts verified, *tokens], and the timings."""
        start, drafted, end = self.events
        target_seconds = end.since(drafted)
        return self.report.tolist(), Measured(
            drafted.since(start), target_seconds, self.proposed.numpy()
        )


class Runner:
    def __init__(
        self, target: Model, drafter: Drafter | None, limits: Limits, graphs: bool
    ) -> None:
        device = self._device = target.device
        kernels = self._kernels = target.kernels
        self._drafter, self._limits, self._vocab = drafter, limits, target.spec.vocab
        self._pad: Callable[[int], int] = padded_rows if device.type == "cuda" else int
        requests, self.capacity = self._pad(limits.requests), self._pad(limits.batch_tokens)
        needs = needs_of(drafter)
        self._store = RequestStore(limits, device, kernels)
        req_indices = self._store.states
        self._target = TargetPass(target, limits.pages, self.capacity, needs.taps)
        self._context = DraftContext(
            requests=req_indices,
            cache=new_cache(target, needs.kv_spec, limits.pages),
            features=self._target.taps.states.new_zeros(len(req_indices.lengths), needs.features),
            target_cache=self._target.cache,
            taps=self._target.taps.states,
        )
        priors, num_proposers = (
            (drafter.priors, drafter.num_proposers) if drafter else (torch.zeros(0), 1)
        )
        self._selector = DraftSelector(
            requests, limits.max_drafts, priors.to(device), kernels, num_proposers
        )
        self._inputs = InputBuffers(
            req_indices, self._store.padding_index, requests, self.capacity, kernels
        )
        self._verifier = Verifier(self._target, req_indices, requests, limits.max_drafts, kernels)
        self._graph_runner = GraphRunner(device, graphs)
        self._compiled = {PLAIN}
        if device.type == "cuda":
            self._warm_up()

    def start(self, plan: Plan, drafting: Drafting, features: SamplingFeatures) -> Started:
        run, drafted = self._graph_runner.run, drafting.depth is not None
        tokens = self._pad(plan.tokens + drafting.tokens)
        self._store.apply(plan)
        self._inputs.load(plan, drafting.tokens)
        proposal = (self._pad(len(plan.decoding)), drafting.depth or 0)
        if drafted:
            self._graph_runner.prepare(
                self._propose, *proposal
            )  # a capture is not part of its cost
        start = Event(self._device)
        if drafted:
            run(self._propose, *proposal)
        after_drafting = Event(self._device)
        run(self._lay_out, tokens, drafted)
        if features != PLAIN:
            self._verifier.prepare(plan, features, self._inputs.batch(tokens), self._inputs.nodes)
        run(self._forward, tokens, plan.tokens + drafting.tokens == len(plan.decoding))
        return Started(plan, drafting, features, (start, after_drafting))

    def finish(self, step: Started, speculating: bool) -> Launched:
        """Queue the rest. With a grammar, every earlier step's tokens must have been recorded."""
        plan, drafting, features, verifier = step.plan, step.drafting, step.features, self._verifier
        run, nodes = self._graph_runner.run, self._pad(max(1, plan.sampling + drafting.tokens))
        if features.mask_words:
            verifier.fill_masks(plan)
        # A capture can neither compile a kernel nor make a lasting buffer.
        (run if features in self._compiled else operator.call)(self._verify, nodes, features)
        self._compiled.add(features)
        scores: list[NodeLogprobs | PromptLogprobs] = []
        if features.top is not None:
            scores.append(verifier.node_logprobs(plan, self._inputs.nodes, nodes, features.top))
        if any(running.request.prompt_unscored for running in plan.prefilling):
            scores.append(verifier.prompt_logprobs(plan, self._inputs.batch(0), self._pad))
        run(self._commit, drafting.depth is not None)
        if speculating:
            run(self._observe, self._pad(plan.tokens + drafting.tokens))
        report = download(verifier.report[: plan.sampling])
        proposed = download(self._selector.proposed)
        return Launched((*step.events, Event(self._device)), report, proposed, scores)

    def measure_costs(self) -> StepCosts:
        """Time steps of each size. No request may have run yet.

        A busy GPU lowers its clock to stay within its power limit, which slows arithmetic but not
        reading. So the steps have varied values, and follow the largest without a pause.
        """
        padded = self._device.type == "cuda"
        on_cpu = [size for size in _CPU_TIMED_SIZES if size <= self.capacity]
        sizes = padded_sizes(self.capacity) if padded else on_cpu
        for size in sizes:
            self._graph_runner.prepare(self._observe, size)
            self._graph_runner.prepare(self._verify, size, PLAIN)
        page = self._target.cache[:, :, 0]
        generator = torch.Generator(self._device).manual_seed(0)
        page.copy_(torch.randn(page.shape, generator=generator, device=self._device))
        events = {}
        for size in [*[sizes[-1] if padded else sizes[0]] * _WARM_STEPS, *reversed(sizes)]:
            self._inputs.rehearse(size, self._vocab)
            start = Event(self._device)
            self._graph_runner.run(self._forward, size, False)
            self._graph_runner.run(self._observe, size)
            passed = Event(self._device)
            self._graph_runner.run(self._verify, size, PLAIN)
            events[size] = (start, passed, Event(self._device))
        forward, sample = ([events[s][i + 1].since(events[s][i]) for s in sizes] for i in (0, 1))
        return StepCosts(sizes, forward, sample, padded)

    # The stages. Forward and verify are apart so that the host can act between them.

    def _propose(self, requests: int, depth: int) -> None:
        assert self._drafter is not None
        req_indices = self._inputs.req_indices[:requests]
        limits = self._inputs.draft_limits(self._limits.lookahead_slots)
        self._selector.offer(
            self._drafter.propose(self._context, req_indices, limits[:requests], depth)
        )
        self._selector.select(limits, self._inputs.budget)

    def _lay_out(self, tokens: int, drafted: bool) -> None:
        self._inputs.build(tokens, self._selector.chosen if drafted else None)

    def _forward(self, tokens: int, decode_only: bool) -> None:
        self._target.run(self._inputs.batch(tokens, decode_only))

    def _verify(self, nodes: int, features: SamplingFeatures) -> None:
        batch = self._inputs.batch(self.capacity)
        self._verifier.run(batch, self._inputs.nodes, self._inputs.decoding, nodes, features)

    def _commit(self, drafted: bool) -> None:
        self._store.commit(self._inputs.batch(0).metadata, self._verifier.accepted)
        if drafted:
            self._selector.learn(self._verifier.accepted)

    def _observe(self, tokens: int) -> None:
        assert self._drafter is not None
        batch, accepted = self._inputs.batch(tokens), self._verifier.accepted
        if self._drafter.branches:  # a chain's accepted drafts are already in place
            metadata = batch.metadata
            places = (
                metadata.page_table,
                metadata.req_indices,
                metadata.context_lens + metadata.draft_offsets,
            )
            self._kernels.compact_paths(
                self._target.cache, *places, accepted.paths, accepted.counts
            )
        self._drafter.observe(self._context, batch, accepted)

    def _warm_up(self) -> None:
        """Compile every kernel and capture the costly graphs, on padding alone."""
        # The largest shapes go first: memory failures come now, and the rest reuse that memory.
        for run in (operator.call, self._graph_runner.run):
            run(self._lay_out, self.capacity, False)
            run(self._forward, self.capacity, False)
            run(self._verify, self.capacity, PLAIN)
            run(self._commit, False)
            if self._drafter:
                run(self._observe, self.capacity)
                run(self._propose, len(self._inputs.req_indices), self._drafter.depths[-1])
                run(self._lay_out, self.capacity, True)
                run(self._commit, True)
            torch.cuda.empty_cache()
        for size in reversed(padded_sizes(self.capacity)):
            self._graph_runner.prepare(self._forward, size, False)
            if size <= len(self._inputs.req_indices):
                self._graph_runner.prepare(self._forward, size, True)
