"""Picks a few example rows of each finish reason, by a hash of their row and sample indices.

So the choice does not depend on how the rows are divided into parts.
"""

from collections import defaultdict
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchspec.core.completion import FinishReason
from batchspec.output.folder import indices, open_part
from batchspec.output.manifest import Manifest
from batchspec.output.stores.location import Location

PER_REASON = 4
_BATCH_ROWS = 64


class _Place(NamedTuple):
    rank: int
    indices: tuple[int, int]
    path: Location
    position: int  # the row's position in the part


class ExampleRows:
    def __init__(self) -> None:
        self._places = defaultdict[str, list[_Place]](list)

    def offer(self, path: Location, first: int, batch: pa.RecordBatch) -> None:
        """Consider the rows of `batch`, which starts at position `first` of the part at `path`."""
        rows, samples = indices(batch)
        ranks = _mixed(_mixed(rows.astype(np.uint64)) + samples.astype(np.uint64))
        for reason in batch["finish_reason"].unique().to_pylist():
            having = np.flatnonzero(pc.equal(batch["finish_reason"], reason))
            offered = [
                _Place(int(ranks[i]), (int(rows[i]), int(samples[i])), path, first + int(i))
                for i in having[np.argsort(ranks[having])[:PER_REASON]]
            ]
            self._places[reason] = sorted(self._places[reason] + offered)[:PER_REASON]

    def rows(self, manifest: Manifest) -> list[pa.RecordBatch]:
        """The chosen rows, successful ones first."""
        return [
            read_row(place.path, place.position, manifest)
            for reason in get_args(FinishReason)
            for place in sorted(self._places[reason], key=lambda place: place.indices)
        ]


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return values


def read_row(path: Location, position: int, manifest: Manifest) -> pa.RecordBatch:
    with open_part(path, manifest) as part:
        group = 0
        while position >= (rows := part.metadata.row_group(group).num_rows):
            group, position = group + 1, position - rows
        batches = part.iter_batches(_BATCH_ROWS, [group], use_threads=False)
        while position >= len(batch := next(batches)):
            position -= len(batch)
        return batch.take([position])
