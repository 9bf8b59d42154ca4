"""What a step costs, as a function of its work.

A trial's own tokens per second would mislead: its batch is small at first, then heavy with prefill,
and its contexts are shorter than a long job's.
"""

from collections.abc import Sequence
from itertools import compress, product

import numpy as np

from batchspec.job.estimate.records import Floats, Step

_STALL = 4  # A step that takes this many times its expected time has waited for something else.
_FEWEST_FULL_STEPS = 8


class StepCosts:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._seconds = np.maximum([step.seconds for step in steps], 1e-9)
        self._work = np.array(
            [(1, s.prefill, s.prefill_pairs, s.decoding, s.decoding_slots) for s in steps], float
        )
        self._full = np.array([step.is_full for step in steps])
        if self._full.sum() < _FEWEST_FULL_STEPS:
            self._full[:] = True
        # A decoding request advances this far in a step of a full batch. Drafts make it more than
        # one. On a GPU it may be less, since a request is in one more step after its EOS.
        full = list(compress(steps, self._full))
        decoded = sum(step.decoded for step in full)
        self.tokens_per_step = decoded / sum(step.decoding for step in full) if decoded else 1.0

        # Relative errors keep a stall from bending the first fit, which then finds the stalls.
        usual = self._work @ _fit(self._work, self._seconds, self._seconds**-2)
        self._usual = np.maximum(usual, self._seconds.min())
        stalls = np.where(self._seconds > _STALL * self._usual, self._seconds - self._usual, 0)
        self._smooth = self._seconds - stalls
        # Kernels compile and graphs are captured early on. Stalls that still come late will recur.
        elapsed = (self._smooth * self._full).cumsum()
        late = self._full & (elapsed > elapsed[-1] / 2)
        self._recurring = 1 + stalls[late].sum() / self._smooth[late].sum()
        self.warm_up_seconds = max(
            float(self._seconds.sum() - self._recurring * self._smooth.sum()), 0.0
        )
        self.progress: Floats = self._smooth.cumsum() / self._smooth.sum()  # of the trial, by step

    def prices(self, weights: Floats | float = 1.0) -> Floats:
        """Returns the seconds for a step, a prefilled token, a pair in the prefill's attention, a
        decoding request, and a slot that it reads. `weights` has an entry for each step.
        """
        prices = _fit(self._work, self._smooth, weights / self._usual)
        full = weights * self._full  # The prices are made to add up to the time of these steps.
        scale = self._recurring * (full @ self._smooth) / (full @ self._work @ prices)
        return np.asarray(prices * scale)


def _fit(work: Floats, seconds: Floats, weights: Floats) -> Floats:
    """Returns non-negative least squares. With five columns, every subset can be tried."""
    units = np.maximum(work.max(0), 1)
    scaled = work / units
    gram, target = (scaled.T * weights) @ scaled, (scaled.T * weights) @ seconds
    best, best_gain = np.zeros(len(units)), 0.0
    for mask in product((False, True), repeat=len(units)):
        if chosen := list(compress(range(len(units)), mask)):
            prices = np.zeros(len(units))
            prices[chosen] = np.linalg.lstsq(gram[np.ix_(chosen, chosen)], target[chosen])[0]
            if prices.min() >= 0 and (gain := prices @ target) > best_gain:
                best, best_gain = prices, gain
    return np.asarray(best / units)
