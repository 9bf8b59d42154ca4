"""How many drafts a step verifies: the number that maximises expected tokens per second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ACCEPT_PROB_BINS = 20  # the device reports drafts by depth and by band of acceptance probability
_ACCEPT_PROBS = (
    np.arange(ACCEPT_PROB_BINS, 0, -1) - 0.5
) / ACCEPT_PROB_BINS  # likeliest band first
_MEMORY = 0.8  # weight of the past in every running estimate
# Trials at full depth keep the estimates current. They get this share of the time, within bounds
# on the steps between them.
_PROBE_SHARE, _PROBE_EVERY = 0.01, (8, 512)


@dataclass(frozen=True)
class Drafting:
    """The host's decision for a step. The device gives `tokens` to the likeliest drafts."""

    depth: int | None = None  # None: the drafter does not propose
    tokens: int = 0


@dataclass(frozen=True)
class StepCosts:
    """Seconds measured at start-up, with no context to attend to."""

    sizes: Sequence[int]  # ascending token counts
    forward: Sequence[float]
    sample: Sequence[float]
    padded: bool  # whether a step is padded to the next size

    def seconds(self, tokens: NDArray[np.int64], nodes: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._lookup(self.forward, tokens) + self._lookup(self.sample, nodes)

    def _lookup(self, seconds: Sequence[float], counts: NDArray[np.int64]) -> NDArray[np.float64]:
        if self.padded:  # not always rising: cuBLAS suits some sizes better than others
            return np.asarray(seconds, np.float64)[np.searchsorted(self.sizes, counts)]
        rising = np.maximum.accumulate(seconds)  # despite timing noise
        beyond = np.maximum(counts / self.sizes[-1], 1)
        return np.interp(counts, self.sizes, rising) * beyond


@dataclass(frozen=True)
class StepShape:
    decoding: int  # requests that can take drafts
    sampling: int  # requests that get a token
    tokens: int  # without drafts


@dataclass(frozen=True)
class Measured:
    """What the device reports about a step."""

    draft_seconds: float
    target_seconds: float  # everything after drafting
    proposed: NDArray[np.int64]  # [depth, CHANCE_BANDS] drafts, verified or not


class FixedBudget:
    """Verify all that the drafter proposes."""

    def __init__(self, max_drafts: int, depth: int) -> None:
        self._max_drafts, self._depth = max_drafts, depth
        self.room = float(max_drafts)

    def choose(self, shape: StepShape) -> Drafting:
        return (
            Drafting(self._depth, shape.decoding * self._max_drafts)
            if shape.decoding
            else Drafting()
        )

    def learn(self, shape: StepShape, drafting: Drafting, measured: Measured) -> None:
        """Nothing measured changes a fixed budget."""


class _Source:
    """What drafting to each of some depths yields and costs, where the deeper includes the rest."""

    def __init__(self, depths: Sequence[int]) -> None:
        self.depths = depths
        levels = max(1, depths[-1])
        self._proposed = np.zeros((levels, ACCEPT_PROB_BINS))  # per decoding request and step
        self._evidence = np.zeros((levels, 1))  # faded count of the requests behind each level
        self._level_seconds: dict[int, float] = {}  # drafting one level, by log2 of the requests
        self.idle_steps = 0  # since it last ran at full depth

    def is_timed(self, requests: int) -> bool:
        return requests.bit_length() in self._level_seconds

    def wants_probe(self, requests: int, step_seconds: float) -> bool:
        if not self.is_timed(requests):
            return True
        wait = self.seconds(requests, self.depths[-1]) / (_PROBE_SHARE * step_seconds)
        return self.idle_steps >= min(max(wait, _PROBE_EVERY[0]), _PROBE_EVERY[1])

    def seconds(self, requests: int, depth: int) -> float:
        return max(1, depth) * self._level_seconds[requests.bit_length()]

    def supply(self, requests: int, depth: int) -> NDArray[np.float64]:
        """Drafts in each band, the likeliest first."""
        supply: NDArray[np.float64] = requests * self._proposed[: max(1, depth)].sum(0)[::-1]
        return supply

    def learn(self, requests: int, depth: int, measured: Measured) -> None:
        levels = max(1, depth)
        past_weight = _MEMORY * self._evidence[:levels]
        self._evidence[:levels] = past_weight + requests
        drafts = past_weight * self._proposed[:levels] + measured.proposed[:levels]
        self._proposed[:levels] = drafts / self._evidence[:levels]
        size, seconds = requests.bit_length(), measured.draft_seconds / levels
        past = self._level_seconds.get(size, seconds)
        self._level_seconds[size] = min(seconds, _MEMORY * past + (1 - _MEMORY) * seconds)


class AutoBudget:
    def __init__(
        self, max_drafts: int, depths: Sequence[int], costs: StepCosts, capacity: int
    ) -> None:
        self._max_drafts, self._costs, self._capacity = max_drafts, costs, capacity
        # At depth 0 the cheap rivals draft alone, so no deeper step shows what they would give.
        groups = ([depth for depth in depths if not depth], [depth for depth in depths if depth])
        self._sources = [_Source(group) for group in groups if group]
        self._overhead = 0.0  # seconds that the start-up costs leave out: mostly reading KV
        self.room = 0.0  # drafts for each decoding request that are worth more than prefill

    def choose(self, shape: StepShape) -> Drafting:
        self.room = self._room(shape.decoding)
        choice = self._choice(shape) if shape.decoding else Drafting()
        for source in self._sources:
            source.idle_steps = 0 if choice.depth == source.depths[-1] else source.idle_steps + 1
        return choice

    def learn(self, shape: StepShape, drafting: Drafting, measured: Measured) -> None:
        tokens, nodes = np.array([[shape.tokens], [shape.sampling]]) + drafting.tokens
        expected = float(self._costs.seconds(tokens, nodes)[0])
        # One stalled step must not distort the estimate for long.
        overhead = min(measured.target_seconds - expected, expected + 2 * self._overhead)
        self._overhead = max(0.0, _MEMORY * self._overhead + (1 - _MEMORY) * overhead)
        for source in self._sources:
            if drafting.depth is not None and drafting.depth in source.depths:
                source.learn(shape.decoding, drafting.depth, measured)

    def _choice(self, shape: StepShape) -> Drafting:
        requests = shape.decoding
        best, choice = self._best(shape, None, 0.0)[0], Drafting()
        for source in self._sources:
            if source.wants_probe(requests, step_seconds=requests / best):
                depth = source.depths[-1]
                return Drafting(depth, self._best(shape, source.supply(requests, depth), 0.0)[1])
        for source in self._sources:
            for depth in source.depths:
                supply, seconds = source.supply(requests, depth), source.seconds(requests, depth)
                rate, tokens = self._best(shape, supply, seconds)
                if rate > best:
                    best, choice = rate, Drafting(depth, tokens)
        return choice

    def _room(self, requests: int) -> float:
        """Where prefill fills the steps, every token has one price, and a draft saves KV reads."""
        if not requests or not self._costs.padded:
            return 0.0
        price = self._costs.forward[-1] / self._costs.sizes[-1]
        price += self._costs.sample[-1] / self._costs.sizes[-1]
        plain = requests * price + self._overhead
        best, room = requests / plain, 0.0
        for source in self._sources:
            for depth in source.depths if source.is_timed(requests) else ():
                supply = source.supply(requests, depth)
                seconds = plain + source.seconds(requests, depth) + price * supply.cumsum()
                rates = (requests + (supply * _ACCEPT_PROBS).cumsum()) / seconds
                if rates.max() > best:
                    best, room = rates.max(), supply.cumsum()[rates.argmax()] / requests
        return room

    def _best(
        self, shape: StepShape, supply: NDArray[np.float64] | None, draft_seconds: float
    ) -> tuple[float, int]:
        """Tokens per second at the best budget for these drafts, and that budget."""
        most = min(self._capacity - shape.tokens, shape.decoding * self._max_drafts)
        if supply is None:
            most, supply = 0, np.zeros(ACCEPT_PROB_BINS)
        budgets = np.arange(most + 1)
        accepted = np.interp(
            budgets, [0, *supply.cumsum()], [0, *(supply * _ACCEPT_PROBS).cumsum()]
        )
        # An accepted draft saves part of a future decoding step, so this step's prefill, which has
        # to be done either way, only decides what further tokens cost.
        with_drafts = self._costs.seconds(shape.tokens + budgets, shape.sampling + budgets)
        plain = self._costs.seconds(np.array([shape.decoding]), np.array([shape.decoding]))[0]
        extra = np.maximum(with_drafts - with_drafts[0], -plain / 2)
        if not self._costs.padded:  # on a CPU, the overhead is arithmetic, and drafts add to it
            extra *= 1 + self._overhead / plain
        seconds = plain + self._overhead + draft_seconds + extra
        rates = (shape.decoding + accepted) / seconds
        best = most - int(rates[::-1].argmax())  # of equals the largest: padding is free
        return float(rates[best]), best
