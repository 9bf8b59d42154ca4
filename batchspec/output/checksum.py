"""A checksum of a whole part, in its own footer. Page checksums leave out headers and the footer.

The checksum covers the file as it was while the checksum's own digits were still zeros.
"""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO

from batchspec.output.stores.location import Location

BLANK = "0" * 32
_BLOCK = 2**20


def seal(path: Path) -> None:
    """Replace `BLANK` in a finished part's footer with the part's checksum."""
    with path.open("r+b") as file:
        place = _find(file, BLANK)
        checksum = _checksum(file, place)
        file.seek(place)
        file.write(checksum.encode())


def is_intact(path: Location, checksum: str) -> bool:
    with path.open("rb") as file:
        return _checksum(file, _find(file, checksum)) == checksum


def _find(file: BinaryIO, digits: str) -> int:
    # A Parquet file ends with its footer, the footer's size and four magic bytes.
    file.seek(-8, os.SEEK_END)
    start = file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
    return start + file.read().rfind(f'"{digits}"'.encode()) + 1


def _checksum(file: BinaryIO, place: int) -> str:
    state = hashlib.sha256()
    file.seek(0)
    for start in range(0, place, _BLOCK):
        state.update(file.read(min(_BLOCK, place - start)))
    state.update(BLANK.encode() + file.read()[len(BLANK) :])
    return state.hexdigest()[: len(BLANK)]
