"""Computes the whole job's throughput over time from its parts' footers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_BINS, _MOST_BINS = 8, 80
_INSTANT = 1e-3


@dataclass(frozen=True)
class Rates:
    """Throughput over running time, which leaves out the periods when no task was running."""

    seconds: float
    tokens_per_second: NDArray[np.float64]  # in equal bins
    pauses: list[float]  # the running times at which the job was paused
    paused_seconds: float
    # These two have the same bins, and come from the parts of `drafter=learn`.
    tokens_per_step: NDArray[np.float64]  # 0 where no part counted steps
    training: NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class _Part:
    started: float
    seconds: float
    bin_seconds: float  # the last bin may be cut short
    tokens: NDArray[np.float32]
    steps: NDArray[np.float32] | None
    training: tuple[float, float] | None  # seconds from the part's start


class Throughput:
    def __init__(self) -> None:
        self.coarse_parts = 0  # the number of parts without a timeline
        self._parts: list[_Part] = []

    def add(self, footer: Mapping[str, Any]) -> None:
        seconds = max(footer["ended"] - footer["started"], _INSTANT)
        even = {"seconds": seconds, "tokens": [footer["completion_tokens"]]}
        timeline = footer.get("timeline", even)
        self.coarse_parts += timeline is even
        tokens = np.array(timeline["tokens"], np.float32)
        # A clock that was set back can end a part before its last bin.
        seconds = max(seconds, (len(tokens) - 1) * timeline["seconds"] + _INSTANT)
        steps = np.array(timeline["steps"], np.float32) if "steps" in timeline else None
        started, training = footer["started"], timeline.get("training")
        self._parts.append(_Part(started, seconds, timeline["seconds"], tokens, steps, training))

    def rates(self) -> Rates | None:
        if not self._parts:
            return None
        self._parts.sort(key=lambda part: part.started)
        origin = end = self._parts[0].started
        starts, pauses, paused = [], [], 0.0
        for part in self._parts:
            if part.started > end + _INSTANT:
                pauses.append(end - origin - paused)
                paused += part.started - end
            starts.append(part.started - origin - paused)
            end = max(end, part.started + part.seconds)
        seconds = end - origin - paused

        bins = min(max(round(seconds), _FEWEST_BINS), _MOST_BINS)
        grid, training = np.linspace(0, seconds, bins + 1), np.zeros(bins, bool)
        tokens, stepped_tokens, steps = np.zeros((3, bins))
        for start, part in zip(starts, self._parts, strict=True):
            edges = np.minimum(np.arange(len(part.tokens) + 1) * part.bin_seconds, part.seconds)
            tokens += (own := _rebinned(part.tokens, start + edges, grid))
            if part.steps is not None:
                stepped_tokens += own
                steps += _rebinned(part.steps, start + edges, grid)
            if part.training:
                first, last = part.training
                training |= (grid[1:] > start + first) & (grid[:-1] <= start + last)
        per_step = np.divide(stepped_tokens, steps, out=np.zeros(bins), where=steps > 0)
        return Rates(seconds, tokens * bins / seconds, pauses, paused, per_step, training)


def _rebinned(
    counts: NDArray[np.float32], edges: NDArray[np.float64], grid: NDArray[np.float64]
) -> NDArray[np.float64]:
    return np.diff(np.interp(grid, edges, np.r_[0, counts.cumsum(dtype=float)]))
