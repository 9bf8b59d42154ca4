"""What a kind of input file provides."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, Protocol

import pyarrow as pa

BATCH_ROWS = 256
BATCH_BYTES = 4 * 2**20  # a running request keeps its row's whole batch alive

Wanted = Callable[[int, int], bool]  # whether any row in [start, stop) is still to do


@dataclass(frozen=True)
class Chunk:
    """Consecutive input rows."""

    start: int
    batch: pa.RecordBatch
    faults: Mapping[int, str] = field(default_factory=dict)  # unreadable rows, by offset in `batch`


class FileFormat(Protocol):
    def fingerprint(self, file: BinaryIO, size: int) -> str: ...

    def inspect(self, file: BinaryIO) -> tuple[int, pa.Schema]:
        """The row count and the schema."""
        ...

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        """At least the wanted rows, numbered from the start of the file."""
        ...
