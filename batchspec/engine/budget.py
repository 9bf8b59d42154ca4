"""How many drafts a step verifies: the number that maximises expected tokens per second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

CHANCE_BANDS = 20  # the device reports drafts by depth and by band of acceptance probability
_CHANCES = (np.arange(CHANCE_BANDS, 0, -1) - 0.5) / CHANCE_BANDS  # likeliest band first
_MEMORY = 0.8  # weight of the past in every running estimate
_PROBE_EVERY = 32  # steps; drafting at full depth now and then keeps the estimates current


@dataclass(frozen=True)
class Drafting:
    """The host's decision for a step. The device gives `tokens` to the likeliest drafts."""

    depth: int = 0  # 0: the drafter does not propose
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

    def __init__(self, width: int, depth: int) -> None:
        self._width, self._depth = width, depth

    def choose(self, shape: StepShape) -> Drafting:
        return Drafting(self._depth, shape.decoding * self._width) if shape.decoding else Drafting()

    def learn(self, shape: StepShape, drafting: Drafting, measured: Measured) -> None:
        """Nothing measured changes a fixed budget."""


class AutoBudget:
    def __init__(self, width: int, depths: Sequence[int], costs: StepCosts, capacity: int) -> None:
        self._width, self._depths, self._costs, self._capacity = width, depths, costs, capacity
        self._proposed = np.zeros((depths[-1], CHANCE_BANDS))  # per decoding request and step
        self._evidence = np.zeros((depths[-1], 1))  # faded count of the requests behind each level
        self._overhead = 0.0  # seconds that the start-up costs leave out: mostly reading KV
        self._level_seconds: dict[int, float] = {}  # drafting one level, by log2 of the requests
        self._since_probe = 0

    def choose(self, shape: StepShape) -> Drafting:
        if not shape.decoding:
            return Drafting()
        level_seconds = self._level_seconds.get(shape.decoding.bit_length())
        self._since_probe += 1
        if level_seconds is None or self._since_probe >= _PROBE_EVERY:
            self._since_probe = 0
            return self._best(shape, self._depths[-1], 0.0)[1]
        options = [self._best(shape, depth, depth * level_seconds) for depth in (0, *self._depths)]
        return max(options, key=lambda option: option[0])[1]

    def learn(self, shape: StepShape, drafting: Drafting, measured: Measured) -> None:
        tokens, nodes = np.array([[shape.tokens], [shape.sampling]]) + drafting.tokens
        expected = float(self._costs.seconds(tokens, nodes)[0])
        # One stalled step must not distort the estimate for long.
        overhead = min(measured.target_seconds - expected, expected + 2 * self._overhead)
        self._overhead = max(0.0, _MEMORY * self._overhead + (1 - _MEMORY) * overhead)
        if depth := drafting.depth:
            past_weight = _MEMORY * self._evidence[:depth]
            self._evidence[:depth] = past_weight + shape.decoding
            drafts = past_weight * self._proposed[:depth] + measured.proposed[:depth]
            self._proposed[:depth] = drafts / self._evidence[:depth]
            size, seconds = shape.decoding.bit_length(), measured.draft_seconds / depth
            past = self._level_seconds.get(size, seconds)
            self._level_seconds[size] = min(seconds, _MEMORY * past + (1 - _MEMORY) * seconds)

    def _best(self, shape: StepShape, depth: int, draft_seconds: float) -> tuple[float, Drafting]:
        """The best budget at this depth, and its tokens per second."""
        most = min(self._capacity - shape.tokens, shape.decoding * self._width) if depth else 0
        budgets = np.arange(most + 1)
        supply = shape.decoding * self._proposed[:depth].sum(0)[::-1]
        accepted = np.interp(budgets, [0, *supply.cumsum()], [0, *(supply * _CHANCES).cumsum()])
        # An accepted draft saves part of a future decoding step, so this step's prefill, which has
        # to be done either way, only decides what further tokens cost.
        with_drafts = self._costs.seconds(shape.tokens + budgets, shape.sampling + budgets)
        plain = self._costs.seconds(np.array([shape.decoding]), np.array([shape.decoding]))[0]
        extra = np.maximum(with_drafts - with_drafts[0], -plain / 2)
        seconds = plain + self._overhead + draft_seconds + extra
        rates = (shape.decoding + accepted) / seconds
        best = most - int(rates[::-1].argmax())  # of equals the largest: padding is free
        return float(rates[best]), Drafting(depth, best)
