"""How long the outputs that were still running would have become.

Short outputs finish first, so the finished ones alone say too little. This is Kaplan and Meier's
estimate, in which a running output counts as at least as long as it is.
"""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from batchspec.job.estimate.records import Floats, Ints


class Tail(Enum):
    """What becomes of an output that has outlasted all others."""

    SHORTEST = auto()  # It stops at once.
    LIKELY = auto()  # It stops at a rate that follows from the longer half of the others.
    LONGEST = auto()  # It runs to its limit.


@dataclass(frozen=True)
class Outputs:
    """The outputs of calls of one kind."""

    lengths: Ints
    limits: Ints
    running: NDArray[np.bool_]
    cut_off: NDArray[np.bool_]  # It ended at its limit, and would have gone on.
    may_stop: bool

    def expected(self, weights: Floats, tail: Tail) -> Floats:
        """Returns [3, calls]: the final length, its square, and the probability of a cut-off."""
        result = np.stack([self.lengths, self.lengths**2, self.cut_off]).astype(np.float64)
        if self.running.any():
            now, limits = self.lengths[self.running], self.limits[self.running]
            longer = self._survival(weights, tail, int(limits.max()))
            # A length is the sum over t of [length > t], and its square that of (2t + 1) times it.
            for row, terms in enumerate([longer, (2 * np.arange(len(longer)) + 1) * longer]):
                sums = np.append(0.0, terms.cumsum())
                result[row, self.running] += (sums[limits] - sums[now]) / longer[now]
            result[2, self.running] = longer[limits] / longer[now]
        return result

    def _survival(self, weights: Floats, tail: Tail, last: int) -> Floats:
        """Returns the probability that an output is longer than each of 0 to `last` tokens."""
        seen, stopped = int(self.lengths.max()), ~(self.running | self.cut_off)
        reached = np.bincount(self.lengths, weights)[::-1].cumsum()[::-1]
        stops = np.bincount(self.lengths, weights * stopped)
        # The longest tail also imagines one endless output, since a rare one may have been missed.
        longer = (1 - stops / (reached + (tail is Tail.LONGEST))).cumprod()
        # Lengths are skewed, so the rate of stopping is taken to fall with the length's root.
        late, falling = (
            slice(seen // 2 + 1, seen + 1),
            np.arange(max(last, seen) + 1).clip(1) ** -0.5,
        )
        late_stops = stops[late].sum() + 0.5 * self.may_stop  # None seen does not mean never.
        rates = falling[seen + 1 :] * late_stops / max(reached[late] @ falling[late], 1)
        if tail is not Tail.LIKELY:
            rates[:] = tail is Tail.SHORTEST and late_stops > 0
        return np.append(longer, longer[-1] * (1 - rates.clip(max=1)).cumprod())
