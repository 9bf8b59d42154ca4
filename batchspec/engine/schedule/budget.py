"""The draft budget: each step verifies the number of drafts that maximises tokens per second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ACCEPT_PROB_BINS = 20  # The device counts drafts by depth and by bin of acceptance probability.
# These are the bins' midpoints, the highest probability first.
_ACCEPT_PROBS = (np.arange(ACCEPT_PROB_BINS, 0, -1) - 0.5) / ACCEPT_PROB_BINS
_DECAY = 0.8  # weight of the past in every running estimate
# A probe is a step that drafts at a group's full depth, to keep its estimates current. Probes may
# cost this share of the time, within these bounds on the number of steps between them.
_PROBE_SHARE, _PROBE_EVERY = 0.01, (8, 512)


@dataclass(frozen=True)
class DraftPlan:
    """The host's decision for a step. The device then picks the `tokens` likeliest drafts."""

    depth: int | None = None  # None: the drafter does not propose
    tokens: int = 0


@dataclass(frozen=True)
class StepCosts:
    """Step latency in seconds by size, measured at start-up with no context to attend to."""

    sizes: Sequence[int]  # ascending token counts
    forward: Sequence[float]
    sample: Sequence[float]
    padded: bool  # whether a step is padded to the next size

    def seconds(self, tokens: NDArray[np.int64], nodes: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.forward_seconds(tokens) + self._lookup(self.sample, nodes)

    def forward_seconds(self, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._lookup(self.forward, tokens)

    def _lookup(self, seconds: Sequence[float], counts: NDArray[np.int64]) -> NDArray[np.float64]:
        if self.padded:  # Latency need not rise with size: cuBLAS suits some sizes better.
            return np.asarray(seconds, np.float64)[np.searchsorted(self.sizes, counts)]
        rising = np.maximum.accumulate(seconds)  # This removes dips that are timing noise.
        beyond = np.maximum(counts / self.sizes[-1], 1)
        return np.interp(counts, self.sizes, rising) * beyond


@dataclass(frozen=True)
class StepShape:
    decoding: int  # requests that can take drafts
    sampling: int  # requests that get a token
    tokens: int  # tokens in the step, not counting drafts


@dataclass(frozen=True)
class StepStats:
    """What the device reports about a step."""

    draft_seconds: float
    target_seconds: float  # everything after drafting
    proposed: NDArray[np.int64]  # [depth, ACCEPT_PROB_BINS] drafts, verified or not
    mask_seconds: float = 0.0  # the host's time for filling grammar masks
    stall_seconds: float = 0.0  # the part of `target_seconds` spent waiting for those masks


class FixedBudget:
    """A budget that verifies every draft that the drafter proposes."""

    def __init__(self, max_drafts: int, depth: int) -> None:
        self._max_drafts, self._depth = max_drafts, depth
        self.reserved_drafts = float(max_drafts)

    def choose(self, shape: StepShape) -> DraftPlan:
        if not shape.decoding:
            return DraftPlan()
        return DraftPlan(self._depth, shape.decoding * self._max_drafts)

    def learn(self, shape: StepShape, drafting: DraftPlan, measured: StepStats) -> None:
        """Nothing measured changes a fixed budget."""


class _DepthStats:
    """Running estimates of acceptance and latency for a group of draft depths.

    Within a group a deeper proposal contains the shallower ones, so it measures them too.
    """

    def __init__(self, depths: Sequence[int]) -> None:
        self.depths = depths
        levels = max(1, depths[-1])
        # `_proposed` holds the mean drafts per decoding request and step, by level and bin.
        self._proposed = np.zeros((levels, ACCEPT_PROB_BINS))
        self._evidence = np.zeros((levels, 1))  # decayed count of the requests seen at each level
        # This is the time to draft one level, keyed by the log2 of the number of requests.
        self._level_seconds: dict[int, float] = {}
        self.idle_steps = 0  # steps since the group's full depth was last drafted

    def is_timed(self, requests: int) -> bool:
        return requests.bit_length() in self._level_seconds

    def wants_probe(self, cost: float) -> bool:
        """A probe's `cost` is the share of a step that it wastes."""
        return self.idle_steps >= min(max(cost / _PROBE_SHARE, _PROBE_EVERY[0]), _PROBE_EVERY[1])

    def seconds(self, requests: int, depth: int) -> float:
        return max(1, depth) * self._level_seconds[requests.bit_length()]

    def histogram(self, requests: int, depth: int) -> NDArray[np.float64]:
        """The expected number of drafts in each bin of acceptance probability, highest first."""
        histogram: NDArray[np.float64] = requests * self._proposed[: max(1, depth)].sum(0)[::-1]
        return histogram

    def learn(self, requests: int, depth: int, measured: StepStats) -> None:
        levels = max(1, depth)
        past_weight = _DECAY * self._evidence[:levels]
        self._evidence[:levels] = past_weight + requests
        drafts = past_weight * self._proposed[:levels] + measured.proposed[:levels]
        self._proposed[:levels] = drafts / self._evidence[:levels]
        size, seconds = requests.bit_length(), measured.draft_seconds / levels
        past = self._level_seconds.get(size, seconds)
        self._level_seconds[size] = min(seconds, _DECAY * past + (1 - _DECAY) * seconds)


class AutoBudget:
    """A budget that chooses each step's depth and draft count from running measurements."""

    def __init__(
        self, max_drafts: int, depths: Sequence[int], costs: StepCosts, capacity: int
    ) -> None:
        self._max_drafts, self._costs, self._capacity = max_drafts, costs, capacity
        # At depth 0 only the cheap proposers run. In a deeper step they compete with the learned
        # drafter, which hides what they would give alone, so depth 0 has its own estimates.
        groups = ([depth for depth in depths if not depth], [depth for depth in depths if depth])
        self._stats = [_DepthStats(group) for group in groups if group]
        self._overhead = 0.0  # seconds per step beyond the start-up costs, mostly for reading KV
        self._node_mask_seconds = 0.0  # the host's time for grammar masks, per verified node
        # The scheduler reserves this many drafts per decoding request before it adds prefill.
        self.reserved_drafts = 0.0

    def choose(self, shape: StepShape) -> DraftPlan:
        self.reserved_drafts = self._drafts_to_reserve(shape.decoding)
        choice = self._choice(shape) if shape.decoding else DraftPlan()
        for stats in self._stats:
            stats.idle_steps = 0 if choice.depth == stats.depths[-1] else stats.idle_steps + 1
        return choice

    def learn(self, shape: StepShape, drafting: DraftPlan, measured: StepStats) -> None:
        tokens, nodes = np.array([[shape.tokens], [shape.sampling]]) + drafting.tokens
        expected = float(self._costs.seconds(tokens, nodes)[0])
        busy = measured.target_seconds - measured.stall_seconds
        # Both estimates rise by a bounded amount, so one slow step cannot distort them for long.
        overhead = min(busy - expected, expected + 2 * self._overhead)
        self._overhead = max(0.0, _DECAY * self._overhead + (1 - _DECAY) * overhead)
        if filled := shape.sampling + min(drafting.tokens, int(measured.proposed.sum())):
            past = self._node_mask_seconds
            latest = min(measured.mask_seconds / filled, expected / filled + 2 * past)
            self._node_mask_seconds = _DECAY * past + (1 - _DECAY) * latest
        for stats in self._stats:
            if drafting.depth is not None and drafting.depth in stats.depths:
                stats.learn(shape.decoding, drafting.depth, measured)

    def _choice(self, shape: StepShape) -> DraftPlan:
        requests = shape.decoding
        plain = self._best(shape, None, 0.0)[0]
        best, choice, rates = plain, DraftPlan(), {}
        for stats in self._stats:
            if not stats.is_timed(requests):
                return self._probe(shape, stats)
            for depth in stats.depths:
                histogram = stats.histogram(requests, depth)
                rates[depth], tokens = self._best(shape, histogram, stats.seconds(requests, depth))
                if rates[depth] > best:
                    best, choice = rates[depth], DraftPlan(depth, tokens)
        for stats in self._stats:
            # A probe may waste its drafting time. A probe of lookup alone drafts cheaply, but loses
            # the tokens that the learned drafter would have added.
            depth = stats.depths[-1]
            drafting = stats.seconds(requests, depth) * plain / requests
            if stats.wants_probe(max(drafting, 1 - rates[depth] / best)):
                return self._probe(shape, stats)
        return choice

    def _probe(self, shape: StepShape, stats: _DepthStats) -> DraftPlan:
        depth = stats.depths[-1]
        return DraftPlan(depth, self._best(shape, stats.histogram(shape.decoding, depth), 0.0)[1])

    def _drafts_to_reserve(self, requests: int) -> float:
        """The drafts per request that are worth reserving when prefill would fill the step.

        Such a step is compute-bound, so every token costs the same, and an accepted draft gains
        only by saving a later step's KV reads. Its forward pass is long enough to hide the masks.
        """
        if not requests or not self._costs.padded:
            return 0.0
        token_seconds = self._costs.forward[-1] / self._costs.sizes[-1]
        token_seconds += self._costs.sample[-1] / self._costs.sizes[-1]
        plain = requests * token_seconds + self._overhead
        best, room = requests / plain, 0.0
        for stats in self._stats:
            for depth in stats.depths if stats.is_timed(requests) else ():
                histogram = stats.histogram(requests, depth)
                drafts = histogram.cumsum()
                seconds = plain + stats.seconds(requests, depth) + token_seconds * drafts
                rates = (requests + (histogram * _ACCEPT_PROBS).cumsum()) / seconds
                if rates.max() > best:
                    best, room = rates.max(), drafts[rates.argmax()] / requests
        return room

    def _best(
        self, shape: StepShape, histogram: NDArray[np.float64] | None, draft_seconds: float
    ) -> tuple[float, int]:
        """Returns the best rate in tokens per second for these drafts, and the budget giving it."""
        most = min(self._capacity - shape.tokens, shape.decoding * self._max_drafts)
        if histogram is None:
            most, histogram = 0, np.zeros(ACCEPT_PROB_BINS)
        budgets = np.arange(most + 1)
        accepted = np.interp(
            budgets, [0, *histogram.cumsum()], [0, *(histogram * _ACCEPT_PROBS).cumsum()]
        )
        # An accepted draft saves part of a future decoding step, so this step's prefill, which has
        # to be done either way, only decides what further tokens cost.
        with_drafts = self._costs.seconds(shape.tokens + budgets, shape.sampling + budgets)
        plain = self._costs.seconds(np.array([shape.decoding]), np.array([shape.decoding]))[0]
        extra = np.maximum(with_drafts - with_drafts[0], -plain / 2)
        if not self._costs.padded:  # On a CPU the overhead is arithmetic, and drafts add to it.
            extra *= 1 + self._overhead / plain
        seconds = plain + self._overhead + draft_seconds + extra
        if self._node_mask_seconds:
            seconds += self._mask_stall(shape, budgets, float(histogram.sum()))
        rates = (shape.decoding + accepted) / seconds
        # A tie goes to the largest budget, since filling the padding is free.
        best = most - int(rates[::-1].argmax())
        return float(rates[best]), best

    def _mask_stall(
        self, shape: StepShape, budgets: NDArray[np.int64], proposed: float
    ) -> NDArray[np.float64]:
        """Returns the seconds for which the device would wait for grammar masks, by budget.

        The host fills a mask for every node. On a GPU it does so during the forward pass.
        """
        nodes: NDArray[np.float64] = shape.sampling + np.minimum(budgets, proposed)
        filling = self._node_mask_seconds * nodes
        if self._costs.padded:
            filling -= self._costs.forward_seconds(shape.tokens + budgets) + self._overhead
        return filling.clip(min=0.0)
