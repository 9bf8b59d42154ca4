"""Short fingerprints that tell whether a file or a setting has changed."""

import hashlib
import json
from io import BufferedIOBase
from typing import BinaryIO, cast

_BLOCK = 64 * 1024


def digest(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def file_digest(file: BinaryIO) -> str:
    """Hashes a newly opened file without seeking, which a server may not allow."""
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()[:32]


def sampled_digest(file: BinaryIO, size: int, blocks: int) -> str:
    """Hashes the size and `blocks` evenly spread blocks, or the whole file if it has no more."""
    state = hashlib.sha256(b"%d" % size)
    if size <= blocks * _BLOCK:
        starts = list(range(0, size, _BLOCK))
    else:
        starts = [(size - _BLOCK) * i // (blocks - 1) for i in range(blocks)]
    for start in starts:
        file.seek(start)
        state.update(file.read(_BLOCK))
    return state.hexdigest()[:32]
