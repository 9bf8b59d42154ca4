"""Puts rows in the input's order, in memory that does not grow with their number.

The order is cut into windows of consecutive rows. SQLite sorts slices of rows by window on disk,
and Arrow sorts the rows within each window. The slices travel as Arrow IPC, so every type comes
back exactly. DuckDB is not used here: it changes or refuses some Arrow types, and its sort runs out
of memory on long rows.
"""

import sqlite3
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec.core.errors import Incomplete

# The database is thrown away, so it needs no journal. It has one user, so it needs no lock, which
# a cluster's filesystem may lack.
_SETUP = """
    PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE slices (window_index INTEGER, content BLOB);
    CREATE INDEX by_window ON slices (window_index);
"""


def in_order(
    batches: Iterable[pa.RecordBatch], window_rows: int, scratch: Path
) -> Generator[pa.Table, None, None]:
    """Yields the rows in tables of at most `window_rows`, sorted by their last column.

    That column holds each row's position in the order, and is dropped.
    """
    path = scratch.absolute() / "sort.tmp"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)) as database:
            database.executescript(_SETUP)
            for batch in batches:
                database.executemany(
                    "INSERT INTO slices VALUES (?, ?)", _slices(batch, window_rows)
                )
            database.commit()
            ordered = database.execute("SELECT * FROM slices ORDER BY window_index")
            for _, slices in groupby(ordered, itemgetter(0)):
                window = pa.concat_tables(_decode(content) for _, content in slices)
                last = window.num_columns - 1
                yield window.remove_column(last).take(np.argsort(window.column(last)))
    except sqlite3.OperationalError as error:
        raise Incomplete(f"cannot sort the rows in {scratch.parent}: {error}") from error
    finally:
        path.unlink(missing_ok=True)


def _slices(batch: pa.RecordBatch, window_rows: int) -> Iterator[tuple[int, bytes]]:
    windows = np.asarray(batch.columns[-1]) // window_rows
    order = np.argsort(windows)
    batch, (indices, starts) = batch.take(order), np.unique(windows[order], return_index=True)
    for index, (start, stop) in zip(indices.tolist(), pairwise([*starts, len(batch)]), strict=True):
        yield index, _encode(batch[start:stop])


def _encode(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with (
        pa.CompressedOutputStream(sink, "zstd") as zstd,
        pa.ipc.new_stream(zstd, batch.schema) as writer,
    ):
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _decode(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(pa.CompressedInputStream(pa.BufferReader(content), "zstd")).read_all()
