"""Puts records in order on disk, so that memory does not grow with their number."""

import os
import struct
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path

_ENTRY = struct.Struct("<QQ")  # An index entry is a record's offset and size.


def in_order(
    records: Iterable[tuple[int, bytes]], count: int, folder: Path
) -> Generator[bytes, None, None]:
    """Yields `count` records in order, given (position, record) pairs in any order.

    A position that has no record yields empty bytes.
    """
    with tempfile.TemporaryFile(dir=folder) as data, tempfile.TemporaryFile(dir=folder) as index:
        index.truncate(count * _ENTRY.size)
        for position, record in records:
            os.pwrite(index.fileno(), _ENTRY.pack(data.tell(), len(record)), position * _ENTRY.size)
            data.write(record)
        data.flush()
        for _ in range(count):
            offset, size = _ENTRY.unpack(index.read(_ENTRY.size))
            yield os.pread(data.fileno(), size, offset)
