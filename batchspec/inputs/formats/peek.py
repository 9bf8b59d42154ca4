"""Looks at the start of a file without seeking, which a server or a gzip stream may not allow."""

import io
from typing import Any, BinaryIO

_BLOCK = 2**16


def peek(file: BinaryIO | io.BufferedIOBase) -> tuple[bytes, BinaryIO]:
    """The first block, and a stream that still starts with it."""
    head = b""
    while len(head) < _BLOCK and (more := file.read(_BLOCK - len(head))):
        head += more
    return head, io.BufferedReader(_Replay(head, file), _BLOCK)


class _Replay(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO | io.BufferedIOBase) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
