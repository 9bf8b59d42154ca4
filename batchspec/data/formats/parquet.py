"""Parquet. Planning reads footers, and a shard reads only its own row groups."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.data.formats.protocol import BATCH_BYTES, BATCH_ROWS, Chunk, Wanted
from batchspec.digests import digest, sampled_digest


class Parquet:
    def fingerprint(self, file: BinaryIO, size: int) -> str:
        # The footer has every column chunk's size and statistics, so few edits leave it unchanged.
        file.seek(max(0, size - 8))
        footer_size = int.from_bytes(file.read(4), "little")
        file.seek(max(0, size - 8 - footer_size))
        footer = digest(file.read(min(footer_size, 2**24)))
        return digest([footer, sampled_digest(file, size, 16 if size <= 2**20 else 2)])

    def inspect(self, file: BinaryIO) -> tuple[int, pa.Schema]:
        parquet = pq.ParquetFile(file)
        return parquet.metadata.num_rows, parquet.schema_arrow

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        # Buffered reads, so that a file with one huge row group is still never held whole.
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        end = 0
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            start, end = end, end + group.num_rows
            if not wanted(start, end):
                continue
            fitting = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            rows = max(1, min(BATCH_ROWS, fitting))
            for batch in parquet.iter_batches(rows, [index], use_threads=False):
                yield Chunk(start, batch)
                start += len(batch)
