"""Which rows belong to a shard, and which of their samples are committed."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchspec.core.options import MAX_ROWS

GENERATION_COST = 1000  # Generating a row counts as this many times the work of copying one.


@dataclass(frozen=True)
class KeptRows:
    """The rows in front that an earlier job has done, in a job whose input has gained rows.

    Shards of equal length would leave the new rows to the last few, so they get equal work.
    """

    rows: int
    cost: int  # the mean work of such a row, from 1 if all are copied to `GENERATION_COST`

    def work_before(self, row: int) -> int:
        return self.cost * min(row, self.rows) + GENERATION_COST * max(0, row - self.rows)


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    def rows(self, planned: int | None, limit: int | None, kept: KeptRows | None = None) -> range:
        """The shard's rows: a contiguous share of a counted input, or a stride through a stream."""
        limit = MAX_ROWS if limit is None else limit
        if planned is None:
            return range(self.index, limit, self.count)
        total = min(planned, limit)
        if kept is None:
            return range(total * self.index // self.count, total * (self.index + 1) // self.count)
        shares = (kept.work_before(total) * i // self.count for i in (self.index, self.index + 1))
        return range(*(bisect_left(range(total), work, key=kept.work_before) for work in shares))


class Ledger:
    """Records which (row, sample) pairs of a shard are committed, in one byte each."""

    def __init__(self, rows: range, samples: int) -> None:
        self.rows, self.samples = rows, samples
        self.strays = 0  # the number of committed rows that are not this shard's
        self.repeats = 0
        # The array grows on demand, since a stream's length is unknown.
        self._done = np.zeros((0, samples), np.bool_)

    @property
    def done(self) -> int:
        return int(np.count_nonzero(self._done))

    def add(self, row_indices: NDArray[np.int64], sample_indices: NDArray[np.int64]) -> None:
        samples = self.samples
        place, ours = self._locate(row_indices, sample_indices)
        self.strays += int((~ours).sum())
        if not ours.any():
            return
        if (needed := int(place[ours].max()) + 1) > len(self._done):
            grown = np.zeros((min(2 * needed, len(self.rows)), samples), np.bool_)
            grown[: len(self._done)] = self._done
            self._done = grown
        cells = np.unique(place[ours] * samples + sample_indices[ours])
        self.repeats += int(ours.sum() - len(cells) + self._done.reshape(-1)[cells].sum())
        self._done.reshape(-1)[cells] = True

    def lacks(
        self, row_indices: NDArray[np.int64], sample_indices: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        place, lacking = self._locate(row_indices, sample_indices)
        known = lacking & (place < len(self._done))
        lacking[known] = ~self._done[place[known], sample_indices[known]]
        return lacking

    def wanted(self, start: int, stop: int) -> bool:
        """Whether the shard has a row in [start, stop) with a sample still to do."""
        first, end = self._places(start, stop)
        return first < end and (end > len(self._done) or not self._done[first:end].all())

    def pending(self, start: int, stop: int) -> list[tuple[int, list[int] | range]]:
        """The shard's unfinished rows in [start, stop), each with the samples that it lacks."""
        first, end = self._places(start, stop)
        every = range(self.samples)
        known = self._done[first:end].tolist()
        lacking = [[sample for sample in every if not done[sample]] for done in known]
        rows = self.rows[first:end]
        return [
            (row, lacking[i] if i < len(lacking) else every)
            for i, row in enumerate(rows)
            if i >= len(lacking) or lacking[i]
        ]

    def _places(self, start: int, stop: int) -> tuple[int, int]:
        first, end = (
            len(range(self.rows.start, min(bound, self.rows.stop), self.rows.step))
            for bound in (start, stop)
        )
        return first, end

    def _locate(
        self, row_indices: NDArray[np.int64], sample_indices: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each row's place in the shard, and whether the pair belongs to the shard at all."""
        place, off_stride = np.divmod(row_indices - self.rows.start, self.rows.step)
        ours = (off_stride == 0) & (place >= 0) & (place < len(self.rows))
        return place, ours & (sample_indices >= 0) & (sample_indices < self.samples)
