"""From a trial to the whole job: tokens, shares, seconds with their range, and a shard's time."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from batchspec.job.estimate.lengths import Tail
from batchspec.job.estimate.records import Floats, Ints, Observations
from batchspec.job.estimate.sample import STRATA
from batchspec.job.estimate.step_cost import StepCosts
from batchspec.job.estimate.workload import Totals, Workload

_REPLICATES = 32
_NUDGE = 0.5  # A replicate moves weights by this much, so that none becomes zero (Fay's method).
_TIME_BLOCKS = 16
_MODEL_ERROR = 0.04  # This standard deviation stands for what the step's five prices leave out.
_DEVIATIONS = 2.2  # A range reaches this many standard errors, which are estimates too.
_REGIONS = 8  # The input is searched for unevenness in this many parts.
_SURE = 4  # Chance seldom explains this many standard errors, even with skewed lengths.
_SIMULATED_BATCHES = 4
_SHUFFLES = 16


@dataclass(frozen=True)
class Range:
    """A likely value, with bounds that should hold about 19 times in 20."""

    low: float
    likely: float
    high: float

    def __add__(self, other: "Range | float") -> "Range":
        added = other if isinstance(other, Range) else Range(other, other, other)
        return Range(self.low + added.low, self.likely + added.likely, self.high + added.high)

    def __mul__(self, factor: float) -> "Range":
        return Range(self.low * factor, self.likely * factor, self.high * factor)


@dataclass(frozen=True)
class Projection:
    """Each amount is the mean over one sample of a row."""

    calls: float
    prompt_tokens: float
    cached_tokens: float
    output_tokens: Range
    cut_off: float  # the calls that reach their token limit
    failed: float
    seconds: Range  # in a full batch
    unseen: float  # This share of the time goes to tokens beyond the longest output seen.
    unevenness: float  # The input's heaviest region takes this many times the mean.
    warm_up_seconds: float
    _step_seconds: float  # A step takes this long, however few requests it has.
    _places: float  # A full batch holds this many samples.
    _durations: Floats  # Each of the trial's samples stays in the batch for this many steps.

    def shard_seconds(self, samples: float) -> Range:
        """Returns a shard's time from its first step to its last."""
        draining = self._draining_steps(samples) * self._step_seconds
        return self.seconds * samples + draining + self.warm_up_seconds

    def shards_for(self, samples: int, seconds: float, most: int) -> int | None:
        """Returns the fewest shards of which the slowest takes at most `seconds`, if any do."""

        def is_enough(count: int) -> bool:
            return self.slowest_seconds(samples, count).likely <= seconds

        count = bisect_left(range(1, most + 1), True, key=is_enough) + 1
        return count if count <= most else None

    def slowest_seconds(self, samples: int, shards: int) -> Range:
        """A shard is a run of consecutive rows, so in an uneven input one has the heavy ones."""
        heavy = min(self.unevenness, shards) * math.ceil(samples / shards)
        return self.shard_seconds(min(heavy, samples))

    def _draining_steps(self, samples: float) -> Range:
        """Returns the steps that a shard adds because its batch empties at the end."""
        places, rng = max(round(self._places), 1), np.random.default_rng(0)
        count, extra = math.ceil(min(samples, _SIMULATED_BATCHES * places)), []
        for _ in range(_SHUFFLES):
            durations, free_at = np.resize(rng.permutation(self._durations), count), [0.0] * places
            for duration in durations.tolist():
                heapq.heapreplace(free_at, free_at[0] + duration)
            extra.append(max(free_at) - durations.sum() / places)
        return Range(min(extra), sum(extra) / _SHUFFLES, max(extra))


def project(
    observed: Observations,
    strata: Mapping[int, int],
    shared: Mapping[int, int],
    job_samples: int,
) -> Projection:
    """`strata` and `shared` map a row's index to its stratum and to its shared prefix's length."""
    outcomes, costs = observed.outcomes, StepCosts(observed.steps)
    workload = Workload(outcomes, shared, observed.capacity, costs.tokens_per_step)
    groups = np.array([strata[outcome.row_index] for outcome in outcomes])
    ones, prices = np.ones(len(outcomes)), costs.prices()

    def means(work: Totals, prices: Floats) -> Floats:
        return np.array([work.mean(work.outputs), work.mean(work.priced @ prices)])

    # Each replicate favours one stratum of every adjacent pair, and some stretches of the trial.
    unsampled = 1 - sum(outcome.finished for outcome in outcomes) / job_samples
    blocks = np.minimum(costs.progress * _TIME_BLOCKS, _TIME_BLOCKS - 1).astype(int)
    rng, replicates = np.random.default_rng(0), []
    for _ in range(_REPLICATES):
        signs = np.outer(rng.choice([-1, 1], STRATA // 2), [-1, 1]).ravel()
        work = workload.totals(1 + _NUDGE * math.sqrt(max(unsampled, 0)) * signs[groups])
        timing = 1 + _NUDGE * rng.choice([-1, 1], _TIME_BLOCKS)[blocks]
        replicates.append(means(work, costs.prices(timing)))
    shortest, work, longest = (workload.totals(ones, tail) for tail in Tail)
    low, likely, high = (means(each, prices) for each in (shortest, work, longest))
    errors = np.std(replicates, 0) / _NUDGE / np.maximum(likely, 1e-12)
    margins = 1 + _DEVIATIONS * np.hypot(errors, [0, _MODEL_ERROR])
    tokens, seconds = map(Range, low / margins, likely, high * margins)

    rows = np.array([outcome.row_index for outcome in outcomes])
    spent = workload.by_outcome(work.shares * (work.priced @ prices))
    return Projection(
        calls=work.shares.sum(),
        prompt_tokens=work.mean(workload.prompts),
        cached_tokens=work.mean(workload.cached),
        output_tokens=tokens,
        cut_off=work.mean(work.cut_off),
        failed=work.failed,
        seconds=seconds,
        unseen=1 - low[1] / likely[1],
        unevenness=_unevenness(spent, rows, groups * _REGIONS // STRATA),
        warm_up_seconds=costs.warm_up_seconds,
        _step_seconds=prices[0],
        _places=work.mean(work.slot_steps) / work.mean(work.priced[:, 0]),
        _durations=workload.by_outcome(work.slot_steps),
    )


def _unevenness(seconds: Floats, rows: Ints, regions: Ints) -> float:
    """Returns the heaviest region's seconds over the mean, or 1 if chance can explain them."""
    _, first, row_of = np.unique(rows, return_index=True, return_inverse=True)
    by_row, regions = np.bincount(row_of, seconds), regions[first]
    counts = np.maximum(np.bincount(regions), 1)
    means = np.bincount(regions, by_row) / counts
    heavy = means[means > by_row.mean() + _SURE * by_row.std() / np.sqrt(counts)]
    return float(heavy.max() / by_row.mean()) if len(heavy) else 1.0
