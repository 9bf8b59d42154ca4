"""The source for `input.rows`: a number of rows that have no columns."""

from collections.abc import Iterator

import pyarrow as pa

from batchspec.inputs.formats.base import BATCH_ROWS, Chunk, Wanted
from batchspec.inputs.growth import unchanged
from batchspec.inputs.plan import InputFile, InputPlan

_BATCH = pa.record_batch({"": pa.nulls(BATCH_ROWS)}).select([])  # It has rows but no columns.


class RowsSource:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def plan(self) -> InputPlan:
        """A plan takes its row count from its files, so an empty file stands for the rows."""
        return InputPlan(_BATCH.schema, (InputFile("input.rows", 0, self._rows, ""),))

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        return []  # The number of rows is a pinned setting.

    def extend(self, earlier: InputPlan) -> InputPlan:
        """A larger `input.rows` continues a smaller one, since a row is only its index."""
        unchanged(earlier, RowsSource(min(self._rows, earlier.rows or 0)).plan())
        return self.plan()

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        return _chunks(0, self._rows, wanted)


def _chunks(start: int, stop: int, wanted: Wanted) -> Iterator[Chunk]:
    """Halves the range, so that a late shard of a huge job finds its rows at once."""
    if not wanted(start, stop):
        return
    if stop - start <= BATCH_ROWS:
        yield Chunk(start, _BATCH.slice(0, stop - start))
    else:
        middle = (start + stop) // 2
        yield from _chunks(start, middle, wanted)
        yield from _chunks(middle, stop, wanted)
