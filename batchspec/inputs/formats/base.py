"""The interface of a file format, and the batching of rows that all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar, Generic, NamedTuple, TypeVar

import pyarrow as pa

from batchspec.core.digests import file_digest
from batchspec.core.errors import RowError
from batchspec.inputs.columns import decode, decoded_type

BATCH_ROWS = 256
BATCH_BYTES = 4 * 2**20  # A running request keeps its row's whole batch alive.
MAX_ROW_SIZE = 64 * 2**20  # It counts characters of a text file, or bytes of Arrow data.
MAX_DEPTH = 64
MAX_COLUMNS = 10_000
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB"

Wanted = Callable[[int, int], bool]  # It tells whether any row in [start, stop) is still to do.
Opener = Callable[[], AbstractContextManager[BinaryIO]]
Types = TypeVar("Types")  # It is what a format learns about one file's columns.

# Dictionary encoding can shrink rows by any factor, so only this many are decoded at a time.
DECODED_ROWS = 16

Raw = TypeVar("Raw")
Row = TypeVar("Row")
# A record is an unparsed row of a text file: its first line's number, its size and its content.
Record = tuple[int, int, Raw]


class Extent(NamedTuple):
    """Says where in a Parquet file a row group lies. `offset` and `size` are in bytes."""

    rows: int
    offset: int
    size: int


@dataclass(frozen=True)
class Chunk:
    """Holds rows that are stored together. `faults` has each unreadable row's error, by offset."""

    start: int
    batch: pa.RecordBatch
    faults: Mapping[int, str] = field(default_factory=dict)
    # The rows' indices count up from `start`. Rows of another job's output are not stored in the
    # order of their indices, which are then listed here.
    numbers: Sequence[int] | None = None


@dataclass
class RowCounts:
    rows: int = 0
    malformed: int = 0
    first_fault: str | None = None


@dataclass(frozen=True)
class Scan(Generic[Types]):
    """Holds what planning learned from one file."""

    counts: RowCounts
    names: Sequence[str]
    types: Types
    dialect: str | None = None
    # Only a Parquet file that is too large for its fingerprint to cover lists its row groups.
    extents: Sequence[Extent] = ()


class FileFormat(ABC, Generic[Types]):
    """Plans and reads one format. Each method gets a newly opened file, or a way to open one."""

    seeks: ClassVar[bool] = False  # A format that does not seek reads a file from front to back.

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        """Returns a digest by which a later run can tell whether the file has changed."""
        return file_digest(file)

    @abstractmethod
    def scan(self, open_file: Opener) -> Scan[Types]:
        """Counts one file's rows and finds its columns."""

    @abstractmethod
    def schema(self, files: Iterable[tuple[str, Types]]) -> pa.Schema:
        """Returns one schema for all the files, given each one's name and column types."""

    @abstractmethod
    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        """Yields at least the wanted rows, numbered from the start of the file.

        `dialect` is what `scan` found when the job was planned.
        """


def parse_all(
    records: Iterable[Record[Raw]], parse: Callable[[Raw], Row], counts: RowCounts
) -> Iterator[Row]:
    """Yields the well-formed rows, and counts every row in `counts`."""
    for line, _, raw in records:
        counts.rows += 1
        try:
            yield parse(raw)
        except RowError as error:
            counts.malformed += 1
            counts.first_fault = counts.first_fault or f"line {line}: {error}"


def parse_wanted(
    records: Iterable[Record[Raw]],
    wanted: Wanted,
    parse: Callable[[Raw], Row],
    build: Callable[[Sequence[Row | None]], pa.RecordBatch],
) -> Iterator[Chunk]:
    """Parses only the batches that hold a wanted row.

    Where `parse` raises RowError, `build` gets None for the row and the chunk records the fault.
    """
    start = 0
    for group in _groups(records):
        if wanted(start, start + len(group)):
            rows: list[Row | None] = []
            faults = {}
            for offset, (line, _, raw) in enumerate(group):
                try:
                    rows.append(parse(raw))
                except RowError as error:
                    rows.append(None)
                    faults[offset] = f"bad_row: line {line}: {error}"
            yield Chunk(start, build(rows), faults)
        start += len(group)


def rebatch(batches: Iterable[pa.RecordBatch], start: int, wanted: Wanted) -> Iterator[Chunk]:
    """Joins and splits consecutive batches of any size. No chunk keeps a larger batch alive."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for piece, piece_size in (p for batch in _decoded(batches) for p in _pieces(batch)):
        if held and (rows + len(piece) > BATCH_ROWS or size + piece_size > BATCH_BYTES):
            if wanted(start, start + rows):
                yield _joined(start, held, size)
            start, held, rows, size = start + rows, [], 0, 0
        held.append(piece)
        rows, size = rows + len(piece), size + piece_size
    if held and wanted(start, start + rows):
        yield _joined(start, held, size)


def _groups(records: Iterable[Record[Raw]]) -> Iterator[list[Record[Raw]]]:
    group: list[Record[Raw]] = []
    size = 0
    for record in records:
        if group and (len(group) == BATCH_ROWS or size + record[1] > BATCH_BYTES):
            yield group
            group, size = [], 0
        group.append(record)
        size += record[1]
    if group:
        yield group


def _decoded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if all(kind == decoded_type(kind) for kind in batch.schema.types):
            yield batch
            continue
        for first in range(0, len(batch), DECODED_ROWS):
            columns = map(decode, batch.slice(first, DECODED_ROWS).columns)
            yield pa.record_batch(list(columns), names=batch.schema.names)


def _pieces(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    size = batch.nbytes
    if len(batch) > 1 and (len(batch) > BATCH_ROWS or size > BATCH_BYTES):
        yield from _pieces(batch.slice(0, len(batch) // 2))
        yield from _pieces(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch, size


def _joined(start: int, pieces: list[pa.RecordBatch], size: int) -> Chunk:
    names = pieces[0].schema.names
    if size > MAX_ROW_SIZE:  # Only a batch of one row can exceed BATCH_BYTES.
        nulls = [pa.nulls(1, kind) for kind in pieces[0].schema.types]
        return Chunk(start, pa.record_batch(nulls, names=names), {0: f"bad_row: {TOO_LARGE}"})
    columns = [pa.concat_arrays([piece[i] for piece in pieces]) for i in range(len(names))]
    return Chunk(start, pa.record_batch(columns, names=names))
