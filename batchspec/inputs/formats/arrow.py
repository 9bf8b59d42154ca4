"""The formats that Arrow reads: Parquet, and Arrow IPC files and streams."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.core.digests import digest, file_digest, sampled_digest
from batchspec.inputs.columns import unify_schemas
from batchspec.inputs.formats.base import (
    BATCH_BYTES,
    DECODED_ROWS,
    Chunk,
    RowCounts,
    Scan,
    Wanted,
    rebatch,
)

_FILE_MAGIC = b"ARROW1"


class Parquet:
    """Planning reads only footers, and a shard reads only its own row groups."""

    seeks = True

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        # The footer has every column chunk's size and statistics, so few edits leave it unchanged.
        file.seek(max(0, size - 8))
        footer_size = int.from_bytes(file.read(4), "little")
        file.seek(max(0, size - 8 - footer_size))
        footer = digest(file.read(min(footer_size, 2**24)))
        return digest([footer, sampled_digest(file, size, 16 if size <= 2**20 else 2)])

    def scan(self, file: BinaryIO) -> Scan[pa.Schema]:
        parquet = pq.ParquetFile(file)
        schema = parquet.schema_arrow
        return Scan(RowCounts(parquet.metadata.num_rows), schema.names, schema)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify_schemas(files)

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        # Reads are buffered, so that even a file with one huge row group is never held whole.
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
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
                yield chunk
                if not wanted(chunk.start + len(chunk.batch), end):
                    break


class Arrow:
    """Reads Arrow IPC files, and the IPC streams that `save_to_disk` writes."""

    seeks = True

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return file_digest(file)

    def scan(self, file: BinaryIO) -> Scan[pa.Schema]:
        schema, batches = _open_ipc(file)
        return Scan(RowCounts(sum(map(len, batches))), schema.names, schema)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify_schemas(files)

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        start = 0
        for batch in _open_ipc(file)[1]:
            if wanted(start, start + len(batch)):
                yield from rebatch([batch], start, wanted)
            start += len(batch)


def _open_ipc(file: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file, options=options)
    return stream.schema, stream
