"""Short fingerprints that tell whether a file or a setting has changed."""

import hashlib
import json
from typing import BinaryIO

_BLOCK = 64 * 1024


def digest(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def whole_digest(file: BinaryIO) -> str:
    """It never seeks, so any server can provide the file."""
    state = hashlib.sha256()
    while block := file.read(16 * _BLOCK):
        state.update(block)
    return state.hexdigest()[:32]


def sampled_digest(file: BinaryIO, size: int, blocks: int) -> str:
    """Of the whole file if it has at most `blocks` blocks, else of that many, evenly spread."""
    state = hashlib.sha256(b"%d" % size)
    if size <= blocks * _BLOCK:
        starts = list(range(0, size, _BLOCK))
    else:
        starts = [(size - _BLOCK) * i // (blocks - 1) for i in range(blocks)]
    for start in starts:
        file.seek(start)
        state.update(file.read(_BLOCK))
    return state.hexdigest()[:32]
