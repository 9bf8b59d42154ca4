"""Draws a seeded random sample of a job's input, ordered so that its first k rows are one too.

A counted input is cut into equal strata, and the sample takes from each in turn, so a sorted input
is covered evenly. Each stratum's rows come from one window, so few Parquet row groups are read.
"""

import heapq
import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchspec.core.options import MAX_ROWS
from batchspec.inputs.formats.base import Chunk, Wanted
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Reader

STRATA = 64
_WINDOW_ROWS = 256
_MOST_BYTES = 2**29
_WITH_PREVIOUS = 512  # This many rows are compared with the row before them, for shared prefixes.
_CHUNK_ROWS = 16


@dataclass(frozen=True)
class Row:
    index: int
    values: pa.RecordBatch
    fault: str | None
    previous: "Row | None" = None  # A job would run this row just before.


@dataclass(frozen=True)
class Rows:
    """Reads as an input that holds just these rows, in this order, under their own indices."""

    rows: Sequence[Row]

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        for first in range(0, len(self.rows), _CHUNK_ROWS):
            rows = self.rows[first : first + _CHUNK_ROWS]
            batch = pa.concat_batches([row.values for row in rows])
            faults = {at: row.fault for at, row in enumerate(rows) if row.fault}
            yield Chunk(rows[0].index, batch, faults, [row.index for row in rows])


@dataclass(frozen=True)
class InputSample:
    rows: list[Row]
    strata: dict[int, int]  # This gives each sampled row's stratum, by its index.
    drawn_from: int  # The sample stands for this many rows, from the first on.
    is_whole: bool  # Those are all the job's rows. Only a stream can be too long to count.
    compared: list[Row]  # These rows have `previous` set, unless they are the input's first.


def draw_sample(
    source: Reader, plan: InputPlan, limit: int | None, seed: int, seconds: float
) -> InputSample:
    """A stream can only be read from its start, which is done for at most `seconds`."""
    rng, limit = np.random.default_rng(seed), MAX_ROWS if limit is None else limit
    if plan.rows is None:
        return _from_stream(source.read(plan, lambda start, stop: True), limit, rng, seconds)
    total = min(plan.rows, limit)
    strata = dict(_stratified(total, rng))
    ranks = {index: rank for rank, index in enumerate(strata)}
    needed = sorted({*ranks, *(index - 1 for index in list(ranks)[:_WITH_PREVIOUS] if index)})

    def wanted(start: int, stop: int) -> bool:
        return bisect_left(needed, start) < bisect_left(needed, stop)

    kept, before = _Lowest(), None
    for chunk in source.read(plan, wanted) if needed else ():
        for offset, index in enumerate(_indices(chunk)):
            if (rank := ranks.get(index, math.inf)) < kept.threshold:
                previous = None
                if rank < _WITH_PREVIOUS and offset:
                    previous = _row(chunk, offset - 1)
                elif rank < _WITH_PREVIOUS and before and _indices(before)[-1] == index - 1:
                    previous = _row(before, len(before.batch) - 1)
                kept.add(rank, _row(chunk, offset, previous))
        before = chunk
    rows = kept.rows()
    return InputSample(rows, strata, total, True, rows[:_WITH_PREVIOUS])


def _stratified(total: int, rng: np.random.Generator) -> Iterator[tuple[int, int]]:
    """Yields row indices with their strata. Each row is as likely as any other at each place."""
    draws: list[tuple[float, int, int]] = []
    for stratum in range(STRATA):
        start, stop = total * stratum // STRATA, total * (stratum + 1) // STRATA
        if count := min(stop - start, _WINDOW_ROWS):
            window = start + (rng.integers(stop - start) + rng.permutation(count)) % (stop - start)
            places = (np.arange(count) + rng.random(count)) / count
            draws += zip(places.tolist(), window.tolist(), [stratum] * count, strict=True)
    return ((index, stratum) for _, index, stratum in sorted(draws))


def _from_stream(
    chunks: Iterable[Chunk], limit: int, rng: np.random.Generator, seconds: float
) -> InputSample:
    kept, seen, is_whole, deadline = _Lowest(), 0, True, time.monotonic() + seconds
    for chunk in chunks:
        if seen and time.monotonic() > deadline:
            is_whole = False
            break
        ranks = rng.random(min(len(chunk.batch), limit - seen))
        for offset in np.flatnonzero(ranks < kept.threshold).tolist():
            kept.add(ranks[offset], _row(chunk, offset))
        if (seen := seen + len(ranks)) == limit:
            break
    rows = kept.rows()
    # The shards of a stream take its rows in turn, so neither place nor neighbours matter.
    strata = {row.index: place % STRATA for place, row in enumerate(rows)}
    return InputSample(rows, strata, seen, is_whole, [])


@dataclass
class _Lowest:
    """Keeps the rows of lowest rank that fit in memory, without favouring small rows."""

    threshold: float = math.inf  # No row of this rank or a higher one is kept.
    _heap: list[tuple[float, int, Row]] = field(default_factory=list)
    _bytes: int = 0

    def add(self, rank: float, row: Row) -> None:
        heapq.heappush(self._heap, (-rank, row.index, row))
        self._bytes += _size(row)
        while len(self._heap) > STRATA * _WINDOW_ROWS or self._bytes > _MOST_BYTES:
            negated, _, dropped = heapq.heappop(self._heap)
            self.threshold, self._bytes = (
                min(self.threshold, -negated),
                self._bytes - _size(dropped),
            )

    def rows(self) -> list[Row]:
        return [row for *_, row in sorted(self._heap, reverse=True)]


def _indices(chunk: Chunk) -> Sequence[int]:
    return chunk.numbers or range(chunk.start, chunk.start + len(chunk.batch))


def _row(chunk: Chunk, offset: int, previous: Row | None = None) -> Row:
    # The row is copied, since a slice would keep its whole batch in memory.
    values = pa.concat_batches([chunk.batch.slice(offset, 1)])
    return Row(_indices(chunk)[offset], values, chunk.faults.get(offset), previous)


def _size(row: Row) -> int:
    return int(row.values.get_total_buffer_size()) + (_size(row.previous) if row.previous else 0)
