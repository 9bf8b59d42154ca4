"""Writes ordered rows into local Parquet or JSONL files of about one size."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.output.export.jsonl import json_lines

# This key in a Parquet file's footer marks it as an export, which a later one may replace.
EXPORT_KEY = b"batchspec_export"
_ROW_GROUP_BYTES = 32 * 2**20  # of Arrow data in memory
_GROUPS_IN_FILE = 8  # A file has at least this many row groups, so that it ends near its size.
_JSON_ROWS = 64


def write_parquet(
    tables: Iterable[pa.Table], schema: pa.Schema, file_bytes: int | None, scratch: Path
) -> list[Path]:
    """Returns the files in order. With no rows there is one, which still has the columns."""
    limit = file_bytes or float("inf")
    groups = _row_groups(tables, min(_ROW_GROUP_BYTES, limit / _GROUPS_IN_FILE))
    paths, group = list[Path](), next(groups, None)
    while group is not None or not paths:
        with _next_file(paths, scratch) as file, _parquet_writer(file, schema) as writer:
            writer.add_key_value_metadata({EXPORT_KEY: b"1"})
            while group is not None:
                writer.write_table(group)
                group = next(groups, None)
                if group is not None and file.tell() + group.nbytes > limit:
                    break
    return paths


def write_jsonl(tables: Iterable[pa.Table], file_bytes: int | None, scratch: Path) -> list[Path]:
    batches = (batch for table in tables for batch in table.to_batches(_JSON_ROWS))
    return write_lines((line for b in batches for line in json_lines(b)), file_bytes, scratch)


def write_lines(lines: Iterator[bytes], file_bytes: int | None, scratch: Path) -> list[Path]:
    """Returns the files in order. Only a file of one line is ever larger than `file_bytes`."""
    paths, line = list[Path](), next(lines, None)
    while line is not None or not paths:
        with _next_file(paths, scratch) as file:
            room = file_bytes or float("inf")
            while line is not None:
                room -= file.write(line)
                line = next(lines, None)
                if line is not None and len(line) > room:
                    break
    return paths


def _next_file(paths: list[Path], scratch: Path) -> BinaryIO:
    """Opens a file under a name that no reader takes for data, and adds it to `paths`."""
    paths.append(scratch / f"{len(paths)}.tmp")
    return paths[-1].open("wb")


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        file, schema, compression="zstd", write_page_checksum=True, write_page_index=True
    )


def _row_groups(tables: Iterable[pa.Table], group_bytes: float) -> Iterator[pa.Table]:
    held, size = list[pa.Table](), 0
    for table in tables:
        step = max(int(len(table) * group_bytes / max(table.nbytes, 1)), 1)
        for start in range(0, len(table), step):
            rows = table.slice(start, step)
            if held and size + rows.nbytes > group_bytes:
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(rows)
            size += rows.nbytes
    if held:
        yield pa.concat_tables(held)
