"""The formats that Arrow reads: Parquet, and Arrow IPC files and streams."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.core.digests import digest, sampled_digest
from batchspec.inputs.columns import unify_schemas
from batchspec.inputs.formats.base import (
    BATCH_BYTES,
    DECODED_ROWS,
    Chunk,
    Extent,
    FileFormat,
    Opener,
    RowCounts,
    Scan,
    Wanted,
    rebatch,
)

_FILE_MAGIC = b"ARROW1"
_HASHED_WHOLE = 2**20
_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


class Parquet(FileFormat[pa.Schema]):
    """The footer gives the row count, and a shard reads only its own row groups."""

    seeks = True

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        # The footer has every column chunk's size and statistics, so few edits leave it unchanged.
        file.seek(max(0, size - 8))
        footer_size = int.from_bytes(file.read(4), "little")
        file.seek(max(0, size - 8 - footer_size))
        footer = digest(file.read(min(footer_size, 2**24)))
        return digest([footer, sampled_digest(file, size, 16 if size <= _HASHED_WHOLE else 2)])

    def scan(self, open_file: Opener) -> Scan[pa.Schema]:
        with open_file() as file:
            footer = pq.read_metadata(file)
            is_spark = _SPARK_KEY in (footer.metadata or {})
            dialect = "spark" if is_spark else "pandas" if _range_indexes(footer) else None
            schema = _open_parquet(file, dialect, footer).schema_arrow
            is_sampled = file.seek(0, os.SEEK_END) > _HASHED_WHOLE
        for name in _range_indexes(footer) if dialect == "pandas" else ():
            schema = schema.append(pa.field(name, pa.int64()))
        groups = map(footer.row_group, range(footer.num_row_groups if is_sampled else 0))
        extents = [_extent(group) for group in groups if group.num_rows]
        return Scan(RowCounts(footer.num_rows), schema.names, schema, dialect, extents)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify_schemas(files)

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        parquet = _open_parquet(file, dialect)
        indexes = _range_indexes(parquet.metadata) if dialect == "pandas" else {}
        end = 0
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            start, end = end, end + group.num_rows
            if not wanted(start, end):
                continue
            fitting = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            rows = max(1, min(DECODED_ROWS, fitting))
            batches = parquet.iter_batches(rows, [index], use_threads=False)
            # Unwanted batches are skipped here, since `rebatch` would measure each of them.
            while not wanted(start, min(start + rows, end)):
                start += len(next(batches))
            for chunk in rebatch(batches, start, wanted):
                yield _with_indexes(chunk, indexes)
                if not wanted(chunk.start + len(chunk.batch), end):
                    break


class Arrow(FileFormat[pa.Schema]):
    """Reads Arrow IPC files, and the IPC streams that `save_to_disk` writes."""

    seeks = True

    def scan(self, open_file: Opener) -> Scan[pa.Schema]:
        with open_file() as file:
            schema, batches = _open_ipc(file)
            return Scan(RowCounts(sum(map(len, batches))), schema.names, schema)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify_schemas(files)

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        start = 0
        for batch in _open_ipc(file)[1]:
            if wanted(start, start + len(batch)):
                yield from rebatch([batch], start, wanted)
            start += len(batch)


def _open_parquet(
    file: BinaryIO, dialect: str | None, footer: pq.FileMetaData | None = None
) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        metadata=footer,
        # Reads are buffered, so that even a file with one huge row group is never held whole.
        buffer_size=2**20,
        pre_buffer=False,
        page_checksum_verification=True,
        # Spark's timestamps are microseconds. As nanoseconds, a year such as 9999 would wrap.
        coerce_int96_timestamp_unit="us" if dialect == "spark" else None,
    )


def _extent(group: pq.RowGroupMetaData) -> Extent:
    columns = [group.column(i) for i in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    end = max(s + c.total_compressed_size for s, c in zip(starts, columns, strict=True))
    return Extent(group.num_rows, min(starts), end - min(starts))


def _range_indexes(footer: pq.FileMetaData) -> dict[str, range]:
    """Finds a named pandas index of evenly spaced numbers, which is stored only as its bounds."""
    described = json.loads((footer.metadata or {}).get(b"pandas", "{}"))
    indexes = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in described.get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
    }
    # A tool that filters or splits a table copies its description, which then no longer fits.
    return {
        name: values
        for name, values in indexes.items()
        if len(values) == footer.num_rows and name not in footer.schema.to_arrow_schema().names
    }


def _with_indexes(chunk: Chunk, indexes: dict[str, range]) -> Chunk:
    batch = chunk.batch
    for name, values in indexes.items():
        own = values[chunk.start : chunk.start + len(batch)]
        batch = batch.append_column(name, pa.array(own, pa.int64()))
    return Chunk(chunk.start, batch, chunk.faults)


def _open_ipc(file: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file, options=options)
    return stream.schema, stream
