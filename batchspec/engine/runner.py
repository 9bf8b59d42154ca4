"""The device's half of a step: draft, lay out, forward, verify, commit. It never waits."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.drafters.protocol import DraftContext, Drafter, Needs
from batchspec.engine.budget import Drafting, Measured, StepCosts
from batchspec.engine.graphs import Moment, Stages
from batchspec.engine.layout import Layout
from batchspec.engine.limits import Limits
from batchspec.engine.rows import RowStore
from batchspec.engine.scheduler import Plan
from batchspec.engine.selection import DraftSelector
from batchspec.engine.verifier import Verifier
from batchspec.models.decoder import Decoder, Taps
from batchspec.models.products import padded_rows
from batchspec.models.spec import ModelSpec
from batchspec_kernels.segments import tile_rows

_CPU_TIMED_SIZES = (1, 4, 16, 64)  # beyond these, time is proportional to tokens
# In keys read by one prefill token, as measured on an H200: what short tiles save on a decoding
# request, and what they cost a prefill token beyond its keys.
_SHORT_GAIN_KEYS, _TILE_KEYS = 400, 150


@dataclass(frozen=True)
class Launched:
    """A step in flight."""

    moments: tuple[Moment, Moment, Moment]  # its start, the end of drafting, its end
    report: Tensor  # on the host, valid after the end
    proposed: Tensor

    def wait(self) -> tuple[list[list[int]], Measured]:
        """Per sampling request [tokens emitted, drafts verified, *tokens], and the timings."""
        start, drafted, end = self.moments
        target_seconds = end.since(drafted)
        return self.report.tolist(), Measured(
            drafted.since(start), target_seconds, self.proposed.numpy()
        )


class Runner:
    def __init__(
        self, target: Decoder, drafter: Drafter | None, limits: Limits, graphs: bool
    ) -> None:
        device = self._device = target.device
        self._target, self._drafter, self._limits = target, drafter, limits
        self._pad: Callable[[int], int] = padded_rows if device.type == "cuda" else int
        requests, self.capacity = self._pad(limits.requests), self._pad(limits.batch_tokens)

        def cache(spec: ModelSpec | None) -> Tensor:
            shape = spec.cache_shape(limits.pages) if spec else (0,)
            return torch.empty(shape, dtype=target.dtype, device=device)  # read only once written

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=target.dtype, device=device)

        needs = drafter.needs if drafter else Needs()
        self._store = RowStore(limits, device, target.kernels)
        self._cache = cache(target.spec)
        self._taps = Taps(needs.taps, zeros(self.capacity, len(needs.taps), target.spec.hidden))
        self._context = DraftContext(
            rows=self._store.rows,
            cache=cache(needs.kv_spec),
            features=zeros(len(self._store.rows.lengths), needs.features),
            target_cache=self._cache,
            taps=self._taps.states,
        )
        priors, rivals = (drafter.priors, drafter.rivals) if drafter else (torch.zeros(0), 1)
        self._selector = DraftSelector(requests, limits.width, priors, device, rivals)
        self._layout = Layout(
            self._store.rows, self._store.spare_row, requests, self.capacity, target.kernels
        )
        self._states = zeros(self.capacity, target.spec.hidden)
        self._verifier = Verifier(target, self._store.rows, requests, limits.width)
        group = target.spec.heads // target.spec.kv_heads
        self._short_drafts = (tile_rows(group, short=True) // group - 1) / 2  # for each request
        # Only on Hopper are short tiles known to give the bits of the long ones.
        hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self._tilings = (False, True) if hopper else (False,)
        self._stages = Stages(device, graphs)
        if device.type == "cuda":
            self._warm_up()

    def launch(self, plan: Plan, drafting: Drafting, speculating: bool) -> Launched:
        run, drafted = self._stages.run, drafting.depth is not None
        tokens = self._pad(plan.tokens + drafting.tokens)
        self._store.apply(plan)
        self._layout.load(plan, drafting.tokens)
        proposal = (self._pad(len(plan.decoding)), drafting.depth or 0)
        if drafted:
            self._stages.prepare(self._propose, *proposal)  # a capture is not part of its cost
        start = Moment(self._device)
        if drafted:
            run(self._propose, *proposal)
            run(self._select)
        after_drafting = Moment(self._device)
        run(self._lay_out, tokens, drafted)
        run(self._forward, tokens, self._is_short(plan, drafting))
        run(self._verify, self._pad(max(1, plan.sampling + drafting.tokens)))
        run(self._commit, drafted)
        if speculating:
            run(self._observe, tokens)
        report = self._download(self._verifier.report[: plan.sampling])
        proposed = self._download(self._selector.proposed)
        return Launched((start, after_drafting, Moment(self._device)), report, proposed)

    def measure_costs(self) -> StepCosts:
        """Time steps of padding alone. No request may be running."""
        padded = self._device.type == "cuda"
        sizes = (
            self._padded_sizes() if padded else [s for s in _CPU_TIMED_SIZES if s <= self.capacity]
        )
        self._layout.load(Plan(), 0)
        forward, sample = [], []
        for size in sizes:
            self._stages.run(self._lay_out, size, False)
            forward.append(
                self._seconds(self._forward, size, False) + self._seconds(self._observe, size)
            )
            sample.append(self._seconds(self._verify, size))
        return StepCosts(sizes, forward, sample, padded)

    # The stages. Forward and verify are apart so that the host can act between them.

    def _propose(self, requests: int, depth: int) -> None:
        assert self._drafter is not None
        rows = self._layout.rows[:requests]
        limits = self._layout.draft_limits(self._limits.reach)[:requests]
        self._selector.offer(self._drafter.propose(self._context, rows, limits, depth))

    def _select(self) -> None:
        self._selector.select(self._layout.draft_limits(self._limits.width), self._layout.budget)

    def _lay_out(self, tokens: int, drafted: bool) -> None:
        self._layout.build(tokens, self._selector.chosen if drafted else None)

    def _forward(self, tokens: int, short: bool) -> None:
        batch = self._layout.batch(tokens, short)
        self._states[:tokens] = self._target.forward(batch, self._cache, self._taps)

    def _verify(self, nodes: int) -> None:
        batch = self._layout.batch(self.capacity)
        self._verifier.run(batch, self._layout.nodes, self._states, self._layout.decoding, nodes)

    def _commit(self, drafted: bool) -> None:
        self._store.commit(self._layout.batch(0).segments, self._verifier.accepted)
        if drafted:
            self._selector.learn(self._verifier.accepted)

    def _observe(self, tokens: int) -> None:
        assert self._drafter is not None
        batch, accepted = self._layout.batch(tokens), self._verifier.accepted
        if self._drafter.branches:  # a chain's accepted drafts are already in place
            segments = batch.segments
            places = (segments.page_table, segments.rows, segments.cached + segments.uncached)
            self._target.kernels.compact_paths(
                self._cache, *places, accepted.paths, accepted.counts
            )
        self._drafter.observe(self._context, batch, accepted)

    def _warm_up(self) -> None:
        """Compile every kernel and capture the costly graphs, on padding alone."""
        # The largest shapes go first: memory failures come now, and the rest reuse that memory.
        for run in (operator.call, self._stages.run):
            run(self._lay_out, self.capacity, False)
            run(self._forward, self.capacity, False)
            run(self._forward, self._pad(1), self._tilings[-1])
            run(self._verify, self.capacity)
            run(self._commit, False)
            if self._drafter:
                run(self._observe, self.capacity)
                run(self._propose, len(self._layout.rows), self._drafter.depths[-1])
                run(self._select)
                run(self._lay_out, self.capacity, True)
                run(self._commit, True)
            torch.cuda.empty_cache()
        for size in reversed(self._padded_sizes()):
            for short in self._tilings:
                self._stages.prepare(self._forward, size, short)

    def _is_short(self, plan: Plan, drafting: Drafting) -> bool:
        """Short tiles read KV faster, but read it again for each few tokens of a segment."""
        chunks = zip(plan.prefilling, plan.chunks, strict=True)
        keys = sum(chunk * (seat.prefilled - chunk // 2 + _TILE_KEYS) for seat, chunk in chunks)
        few_drafts = drafting.tokens <= self._short_drafts * len(plan.decoding)
        return self._tilings[-1] and few_drafts and keys <= _SHORT_GAIN_KEYS * len(plan.decoding)

    def _padded_sizes(self) -> list[int]:
        return sorted({self._pad(tokens) for tokens in range(1, self.capacity + 1)})

    def _seconds(self, stage: Callable[..., None], *shapes: int) -> float:
        self._stages.run(stage, *shapes)  # the first run may capture
        start = Moment(self._device)
        self._stages.run(stage, *shapes)
        return Moment(self._device).since(start)

    def _download(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return host.copy_(tensor, non_blocking=True)
