"""Puts records in order on disk, so that memory does not grow with their number."""

import os
import struct
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path

_ENTRY = struct.Struct("<QQ")  # of the index: a record's offset and size


def in_order(
    records: Iterable[tuple[int, bytes]], count: int, folder: Path
) -> Generator[bytes, None, None]:
    """Each record comes with its place, below `count`. A place without one gives no bytes."""
    with tempfile.TemporaryFile(dir=folder) as data, tempfile.TemporaryFile(dir=folder) as index:
        index.truncate(count * _ENTRY.size)
        for place, record in records:
            os.pwrite(index.fileno(), _ENTRY.pack(data.tell(), len(record)), place * _ENTRY.size)
            data.write(record)
        data.flush()
        for _ in range(count):
            offset, size = _ENTRY.unpack(index.read(_ENTRY.size))
            yield os.pread(data.fileno(), size, offset)
