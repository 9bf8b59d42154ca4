"""The device's half of a step: draft, lay out, forward, verify, commit.

It never waits, except for the nodes that a grammar must see.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchspec.cache.manager import CacheUpdates
from batchspec.cache.store import CacheStore
from batchspec.device.graph_runner import Event, GraphRunner
from batchspec.device.padding import padded_rows, padded_sizes
from batchspec.device.transfer import download
from batchspec.drafters.protocol import DraftContext, Drafter, needs_of
from batchspec.engine.limits import Limits
from batchspec.engine.logits.logprobs import NodeLogprobs, PrefillLogprobs, spans_to_score
from batchspec.engine.schedule.budget import DraftPlan, StepCosts, StepStats
from batchspec.engine.schedule.step import Plan, StepInput
from batchspec.engine.worker.features import PLAIN, SamplingFeatures
from batchspec.engine.worker.inputs import InputBuffers
from batchspec.engine.worker.ranks import Ranks, RankSetup, commit_cache
from batchspec.engine.worker.request_store import RequestStore
from batchspec.engine.worker.selection import DraftSelector
from batchspec.engine.worker.target import TargetPass
from batchspec.engine.worker.verifier import Verifier
from batchspec.models.protocol import Model
from batchspec_kernels.attention.paging import pages_for

_CPU_TIMED_SIZES = (1, 4, 16, 64)  # Beyond these, time is proportional to tokens.
_WARM_STEPS = 4


@dataclass(frozen=True)
class Started:
    """A step that is queued up to the end of its forward pass."""

    plan: Plan
    drafting: DraftPlan
    features: SamplingFeatures
    events: tuple[Event, Event]  # its start, the end of drafting
    forward_end: Event | None  # Only a step with grammar masks records it.


@dataclass(frozen=True)
class MaskTimes:
    host_seconds: float
    stall: tuple[Event, Event]  # the end of the forward pass, the masks' arrival


@dataclass(frozen=True)
class Launched:
    """A step in flight."""

    events: tuple[Event, Event, Event]  # its start, the end of drafting, its end
    report: Tensor  # on the host, valid after the end
    proposed: Tensor
    logprobs: list[NodeLogprobs | PrefillLogprobs]
    masks: MaskTimes | None

    def wait(self) -> tuple[list[list[int]], StepStats]:
        """Returns [tokens emitted, drafts verified, *tokens] for each request, and the timings."""
        start, drafted, end = self.events
        target_seconds = end.since(drafted)
        stats = StepStats(drafted.since(start), target_seconds, self.proposed.numpy())
        if self.masks:
            forward_end, arrival = self.masks.stall
            stall = arrival.since(forward_end)
            stats = replace(stats, mask_seconds=self.masks.host_seconds, stall_seconds=stall)
        return self.report.tolist(), stats


class Runner:
    def __init__(
        self, target: Model, drafter: Drafter | None, limits: Limits, graphs: bool, ranks: Ranks
    ) -> None:
        device, kernels = target.device, target.kernels
        self._device, self._ranks = device, ranks
        self._drafter, self._limits, self._vocab = drafter, limits, target.spec.vocab
        self._pad: Callable[[int], int] = padded_rows if device.type == "cuda" else int
        requests, self.capacity = self._pad(limits.requests), self._pad(limits.batch_tokens)
        needs, self._branches = needs_of(drafter), drafter is not None and drafter.branches
        self._requests = RequestStore(limits, device, kernels)
        states = self._requests.states
        indices, columns = states.tokens.shape
        table_shape = (indices, pages_for(columns))
        self._cache = cache = CacheStore(
            limits.cache,
            limits.blocks,
            target_layers=len(target.states),
            table_shape=table_shape,
            draft_states=states.tokens.new_zeros(
                indices, needs.draft_state_size, dtype=target.dtype
            ),
            kernels=kernels,
        )
        ranks.build(RankSetup(limits, graphs, self._branches, requests, self.capacity, table_shape))
        several = ranks.split.size > 1
        self._target = TargetPass(target, cache.target, self.capacity, needs.aux_layers, several)
        self._context = DraftContext(
            states, cache.drafter, cache.draft_states, cache.target, self._target.aux.states
        )
        priors = (drafter.priors if drafter else torch.zeros(0)).to(device)
        proposers = drafter.num_proposers if drafter else 1
        self._selector = DraftSelector(requests, limits.max_drafts, priors, kernels, proposers)
        padding = self._requests.padding_index
        self._inputs = InputBuffers(states, padding, requests, self.capacity, kernels)
        self._verifier = Verifier(self._target, states, requests, limits.max_drafts, kernels)
        self._graphs = GraphRunner(device, graphs, ranks.announce)
        self._compiled: set[tuple[str, Hashable]] = {(self._verify.__name__, PLAIN)}
        if device.type == "cuda":
            self._warm_up()

    def start(self, plan: Plan, drafting: DraftPlan, features: SamplingFeatures) -> Started:
        run, drafted = self._graphs.run, drafting.depth is not None
        tokens = self._pad(plan.tokens + drafting.tokens)
        self._load(plan.step_input(), drafting.tokens)
        proposal = (self._pad(len(plan.decoding)), drafting.depth or 0)
        if drafted:  # A capture must not count as time spent on drafting.
            self._graphs.prepare(self._propose, *proposal)
        start = Event(self._device)
        if drafted:
            run(self._propose, *proposal)
        after_drafting = Event(self._device)
        run(self._lay_out, tokens, drafted)
        if features != PLAIN:
            self._verifier.prepare(plan, features, self._inputs.batch(tokens), self._inputs.nodes)
        decode_only = plan.tokens + drafting.tokens == len(plan.decoding)
        if plan.groups:
            self._run_once_compiled(self._forward_shared, tokens, decode_only)
        else:
            run(self._forward, tokens, decode_only)
        forward_end = Event(self._device) if features.mask_words else None
        return Started(plan, drafting, features, (start, after_drafting), forward_end)

    def finish(self, step: Started, speculating: bool) -> Launched:
        """Queues the rest. With a grammar, every earlier step's tokens must have been recorded."""
        plan, drafting, features, verifier = step.plan, step.drafting, step.features, self._verifier
        run, nodes = self._graphs.run, self._pad(max(1, plan.sampling + drafting.tokens))
        masks = None
        if step.forward_end:
            host_seconds = verifier.fill_masks(plan)
            masks = MaskTimes(host_seconds, (step.forward_end, Event(self._device)))
        self._run_once_compiled(self._verify, nodes, features)
        collected: list[NodeLogprobs | PrefillLogprobs] = []
        if features.top is not None:
            collected.append(verifier.node_logprobs(plan, self._inputs.nodes, nodes, features.top))
        if spans := spans_to_score(plan):  # These tokens precede the sampled ones.
            collected.insert(0, verifier.prefill_logprobs(spans, self._inputs.batch(0), self._pad))
        run(self._commit, drafting.depth is not None)
        if speculating:
            run(self._observe, self._pad(plan.tokens + drafting.tokens))
        report = download(verifier.report[: plan.sampling])
        proposed = download(self._selector.proposed)
        return Launched((*step.events, Event(self._device)), report, proposed, collected, masks)

    def measure_costs(self) -> StepCosts:
        """Times steps of each size. No request may have run yet.

        A busy GPU lowers its clock to stay within its power limit, which slows arithmetic but not
        reading. So the steps have varied values, and follow the largest without a pause.
        """
        padded = self._device.type == "cuda"
        on_cpu = [size for size in _CPU_TIMED_SIZES if size <= self.capacity]
        sizes = padded_sizes(self.capacity) if padded else on_cpu
        for size in sizes:
            self._graphs.prepare(self._observe, size)
            self._graphs.prepare(self._verify, size, PLAIN)
        self._graphs.call(self._scramble)
        events = {}
        for size in [*[sizes[-1] if padded else sizes[0]] * _WARM_STEPS, *reversed(sizes)]:
            self._inputs.rehearse(size, self._vocab)
            start = Event(self._device)
            self._graphs.run(self._forward, size, False)
            self._graphs.run(self._observe, size)
            passed = Event(self._device)
            self._graphs.run(self._verify, size, PLAIN)
            events[size] = (start, passed, Event(self._device))
        forward, sample = ([events[s][i + 1].since(events[s][i]) for s in sizes] for i in (0, 1))
        return StepCosts(sizes, forward, sample, padded)

    def _run_once_compiled(self, stage: Callable[..., None], size: int, variant: Hashable) -> None:
        """Runs a new variant directly, since a capture cannot compile or make a lasting buffer."""
        key = (stage.__name__, variant)
        (self._graphs.run if key in self._compiled else self._graphs.call)(stage, size, variant)
        self._compiled.add(key)

    def _load(self, step: StepInput, draft_budget: int) -> None:
        if step.admissions:
            self._requests.admit(step.admissions)
        self._graphs.call(self._update, step.cache_updates)
        self._inputs.load(step, draft_budget)

    # These are the stages. Forward and verify are apart, so that the host can act between them.
    # Every other rank runs those that `FollowerStages` has too.

    def _scramble(self) -> None:
        self._cache.scramble_first_block()

    def _update(self, updates: CacheUpdates) -> None:
        self._cache.update(updates)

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
        self._ranks.split.broadcast(self._inputs.storage)
        self._target.run(self._inputs.batch(tokens, decode_only))

    def _forward_shared(self, tokens: int, decode_only: bool) -> None:
        self._ranks.split.broadcast(self._inputs.storage)
        self._target.run(self._inputs.batch(tokens, decode_only, shared=True))

    def _verify(self, nodes: int, features: SamplingFeatures) -> None:
        batch = self._inputs.batch(self.capacity)
        self._verifier.run(batch, self._inputs.nodes, self._inputs.decoding, nodes, features)

    def _commit(self, drafted: bool) -> None:
        metadata, accepted = self._inputs.batch(0).metadata, self._verifier.accepted
        self._requests.commit(metadata, accepted)
        commit_cache(
            self._cache,
            self._ranks.split,
            metadata,
            accepted.paths,
            accepted.counts,
            drafted and self._branches,
        )
        if drafted:
            self._selector.learn(accepted)

    def _observe(self, tokens: int) -> None:
        assert self._drafter is not None
        self._drafter.observe(self._context, self._inputs.batch(tokens), self._verifier.accepted)

    def _warm_up(self) -> None:
        """Compiles every kernel and captures the costly graphs, on padding alone."""
        # The largest shapes go first: memory failures come now, and the rest reuse that memory.
        for run in (self._graphs.call, self._graphs.run):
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
            self._graphs.prepare(self._forward, size, False)
            if size <= len(self._inputs.req_indices):
                self._graphs.prepare(self._forward, size, True)
