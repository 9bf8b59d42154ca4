"""The work that the trial's calls stand for, had each of them run to its end inside a long job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchspec.job.estimate.lengths import Outputs, Tail
from batchspec.job.estimate.records import Capacity, Floats, Outcome

# This many of a row's first calls each have their own distribution of lengths. The rest share one.
_KINDS = 8
_EMPTY_SLOTS = 8  # A request's last page is half empty.


@dataclass(frozen=True)
class Totals:
    """Each array has an entry for each call."""

    shares: Floats  # These are the calls' weights in `mean`.
    outputs: Floats
    cut_off: Floats
    slot_steps: Floats  # A call holds a place in the batch for this many steps.
    priced: Floats  # [calls, 5]: what `StepCosts.prices` charges for
    failed: float  # the share of samples

    def mean(self, amounts: Floats) -> float:
        """Returns what the calls of one sample of a row add up to, on average."""
        return float(self.shares @ amounts)


class Workload:
    def __init__(
        self,
        outcomes: Sequence[Outcome],
        shared: Mapping[int, int],
        capacity: Capacity,
        tokens_per_step: float,
    ) -> None:
        """`shared` gives some rows' tokens that repeat the start of the row before them."""
        self._capacity, self._tokens_per_step = capacity, tokens_per_step
        self._counts = np.array([len(outcome.calls) for outcome in outcomes])
        self._finished = np.array([outcome.finished for outcome in outcomes])
        self._failed = np.array([outcome.error is not None for outcome in outcomes])
        self._between = ~self._finished & [all(c.finish_reason for c in o.calls) for o in outcomes]
        calls = [call for outcome in outcomes for call in outcome.calls]
        self._owners = np.repeat(np.arange(len(outcomes)), self._counts)  # each call's outcome
        self._depths = np.arange(len(calls)) - (self._counts.cumsum() - self._counts)[self._owners]
        self.prompts = np.array([call.prompt for call in calls], np.float64)
        # Preemption costs this many tokens of prefill for each that is generated.
        self._recomputing = sum(c.recomputed for c in calls) / max(sum(c.output for c in calls), 1)

        cached = np.array([call.cached for call in calls], np.float64)  # None becomes NaN.
        for depth in np.unique(self._depths):
            self._fill(cached, np.zeros(len(calls)), self._depths == depth)
        # In the job, a row follows its neighbour in the input and finds their common prefix cached.
        neighbours = np.array([shared.get(outcome.row_index, np.nan) for outcome in outcomes])
        found = np.minimum(neighbours[self._owners], [call.shareable for call in calls])
        self.cached = np.where(self._depths == 0, np.maximum(cached, found), cached)
        self._fill(self.cached, cached, self._depths == 0)

        kinds = 2 * np.minimum(self._depths, _KINDS) + [call.may_stop for call in calls]
        lengths = np.array([call.output for call in calls], np.int64)
        limits = np.maximum([call.limit for call in calls], lengths)
        running = np.array([call.finish_reason is None for call in calls])
        cut_off = np.array([call.finish_reason == "length" for call in calls])
        self._outputs = [
            (own, Outputs(lengths[own], limits[own], running[own], cut_off[own], bool(kind % 2)))
            for kind in np.unique(kinds)
            for own in [kinds == kind]
        ]

    def _fill(self, cached: Floats, floor: Floats, among: NDArray[np.bool_]) -> None:
        """Fills each NaN in `cached` at the other calls' hit rate for the tokens beyond `floor`."""
        known, unknown = among & ~np.isnan(cached), among & np.isnan(cached)
        share = (cached - floor)[known].sum() / max((self.prompts - floor)[known].sum(), 1)
        cached[unknown] = (floor + share * (self.prompts - floor))[unknown]

    def by_outcome(self, amounts: Floats) -> Floats:
        return np.bincount(self._owners, amounts, len(self._counts)).astype(np.float64)

    def totals(self, weights: Floats, tail: Tail = Tail.LIKELY) -> Totals:
        """`weights` has an entry for each outcome."""
        shares, failed = self._shares(weights)
        outputs, squares, cut_off = expected = np.zeros((3, len(self._owners)))
        for own, kind in self._outputs:
            expected[:, own] = kind.expected(weights[self._owners[own]], tail)

        capacity, prompts = self._capacity, self.prompts
        decoding = np.maximum(outputs - 1, 0) / self._tokens_per_step  # Prefill gives one token.
        recomputed = self._recomputing * outputs
        prefill = prompts - self.cached + recomputed
        pairs = (prompts**2 - self.cached**2 + recomputed * prompts) / 2
        slots = capacity.slots_of(prompts + squares / np.maximum(2 * outputs, 1))
        # A later call's cached tokens are its own row's, and no other request holds them.
        borrowed = capacity.slots_of(self.cached * (self._depths == 0))
        own_slots = slots - borrowed + capacity.slots_of(np.full(1, _EMPTY_SLOTS))
        # A full batch has run out of places, of memory or of tokens, whichever comes first.
        steps = max(
            (decoding + 1) / capacity.requests,
            (decoding + 1) * own_slots / capacity.slots,
            (decoding + prefill) / capacity.step_tokens,
            key=lambda needed: float(shares @ needed),
        )
        priced = np.stack([steps, prefill, pairs, decoding, decoding * slots], 1)
        return Totals(shares, outputs, cut_off, decoding + 1, priced, failed)

    def _shares(self, weights: Floats) -> tuple[Floats, float]:
        """Returns each call's weight in the mean over samples, and the share of those that fail.

        A sample that is in the middle of a call may or may not make another, so it counts only up
        to that call. One that is between calls, or before its first, is waiting to make one.
        """
        shares, failed, reaching = np.zeros(len(self._owners)), 0.0, 1.0
        for depth in range(self._counts.max() + 1):
            at_depth, here = self._counts == depth, self._depths == depth
            going_on = weights @ ((self._counts > depth) | (at_depth & self._between))
            ended = weights * (at_depth & self._finished)
            if decided := going_on + ended.sum():
                failed += reaching * (ended @ self._failed) / decided
                reaching *= going_on / decided
                shares[here] = (
                    reaching * weights[self._owners[here]] / (weights @ (self._counts > depth))
                )
        return shares, failed
