"""What a kind of input file provides."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Generic, Protocol, TypeVar

import pyarrow as pa

BATCH_ROWS = 256
BATCH_BYTES = 4 * 2**20  # a running request keeps its row's whole batch alive
MAX_ROW_SIZE = 64 * 2**20  # characters of a text file, or bytes of Arrow data
MAX_DEPTH = 64
MAX_COLUMNS = 10_000
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB"

Wanted = Callable[[int, int], bool]  # whether any row in [start, stop) is still to do
Types = TypeVar("Types")  # what a format knows about one file's columns


@dataclass(frozen=True)
class Chunk:
    """Consecutive input rows."""

    start: int
    batch: pa.RecordBatch
    faults: Mapping[int, str] = field(default_factory=dict)  # unreadable rows, by offset in `batch`


@dataclass
class Tally:
    rows: int = 0
    malformed: int = 0
    first_fault: str | None = None


@dataclass(frozen=True)
class Scan(Generic[Types]):
    tally: Tally
    names: Sequence[str]
    types: Types


class FileFormat(Protocol[Types]):
    """Each method is given a newly opened file."""

    @property
    def seeks(self) -> bool:
        """False if it reads a file from front to back only."""
        ...

    def fingerprint(self, file: BinaryIO, size: int) -> str: ...

    def scan(self, file: BinaryIO) -> Scan[Types]: ...

    def schema(self, files: Iterable[tuple[str, Types]]) -> pa.Schema:
        """One schema for all the files, which are given by name."""
        ...

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        """At least the wanted rows, numbered from the start of the file."""
        ...
