"""Numbers the rows of another job's parts by their `row_index` and `sample_index`.

Parts hold rows in the order in which they finished. A row's number seeds its text, so numbering
the rows as they are stored would make one job's text depend on how the job before it was run.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchspec.core.options import MAX_ROWS
from batchspec.core.output_names import PART
from batchspec.inputs.formats.base import BATCH_ROWS, Wanted
from batchspec.inputs.plan import InputFile

_KEYS = ["row_index", "sample_index"]


@dataclass(frozen=True)
class PartGroup:
    """Holds parts whose ranges of `row_index` overlap, so that they must be sorted together.

    Their rows get the numbers in `range(start, stop)`.
    """

    start: int
    stop: int
    files: list[InputFile]


def are_parts(names: Iterable[str], schema: pa.Schema) -> bool:
    has_keys = all(k in schema.names and pa.types.is_integer(schema.field(k).type) for k in _KEYS)
    return has_keys and all(PART.fullmatch(posixpath.basename(name)) for name in names)


def row_bounds(file: BinaryIO) -> tuple[int, int]:
    """Returns bounds on a part's `row_index`, both inclusive, from its footer."""
    footer = pq.read_metadata(file)
    column = [column.path for column in footer.schema].index("row_index")
    known = [footer.row_group(i).column(column).statistics for i in range(footer.num_row_groups)]
    if not known or not all(s is not None and s.has_min_max for s in known):
        return 0, MAX_ROWS
    return min(s.min for s in known), max(s.max for s in known)


def part_groups(files: Sequence[InputFile]) -> Iterator[PartGroup]:
    """Yields the groups in order. The parts in one folder are one job's, and jobs do not mix."""
    places = [
        ((file.wave or 0, posixpath.dirname(file.name)), file.row_bounds or (0, MAX_ROWS))
        for file in files
    ]
    group: list[InputFile] = []
    start = stop = 0
    reach = ((0, ""), -1)  # It holds the group's wave and folder, and its greatest `row_index`.
    for (origin, (least, most)), file in sorted(
        zip(places, files, strict=True), key=lambda p: p[0]
    ):
        if group and (origin, least) > reach:
            yield PartGroup(start, stop, group)
            start, group = stop, []
        group.append(file)
        stop, reach = stop + file.rows, max(reach, (origin, most))
    if group:
        yield PartGroup(start, stop, group)


def read_keys(file: BinaryIO) -> pa.Table:
    with pq.ParquetFile(file, page_checksum_verification=True) as part:
        return part.read(_KEYS, use_threads=False)


def number_rows(
    group: PartGroup, keys: Sequence[pa.Table], wanted: Wanted
) -> Iterator[tuple[InputFile, NDArray[np.int64], Wanted]]:
    """Yields each file with its rows' numbers, and with `wanted` for the rows as it stores them."""
    rows, samples = (np.concatenate([np.asarray(table[key]) for table in keys]) for key in _KEYS)
    ranks = np.empty(len(rows), np.int64)
    ranks[np.lexsort((samples, rows))] = np.arange(len(rows))
    starts = range(group.start, group.stop, BATCH_ROWS)
    blocks = np.array([wanted(s, min(s + BATCH_ROWS, group.stop)) for s in starts], np.bool_)
    ends = np.cumsum([file.rows for file in group.files])
    for file, own in zip(group.files, np.split(ranks, ends[:-1]), strict=True):
        yield file, group.start + own, _any_of(blocks[own // BATCH_ROWS])


def _any_of(mask: NDArray[np.bool_]) -> Wanted:
    return lambda start, stop: bool(mask[start:stop].any())
