"""Opens remote files so that a dropped connection costs a retry, however long a read takes."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, cast

import fsspec

from batchspec.core.errors import Incomplete
from batchspec.core.retry import with_backoff

_SILENCE_SECONDS = 120  # A connection that sends nothing for this long counts as dropped.


def open_remote(fs: fsspec.AbstractFileSystem, path: str, size: int) -> BinaryIO:
    def connect(position: int) -> Any:
        file = fs.open(path, "rb")
        if position:
            file.seek(position)
        return file

    return cast(BinaryIO, _ReconnectingFile(connect, size))


class HttpFile:
    """One file at an http(s) URL."""

    def __init__(self, fs: fsspec.AbstractFileSystem, url: str) -> None:
        import aiohttp  # It is optional, and fsspec has imported it by now.

        # aiohttp's default limits a whole response to 300 s, but a shard reads for hours.
        timeout = aiohttp.ClientTimeout(
            total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS
        )
        self._fs = type(fs)(
            **fs.storage_options | {"client_kwargs": fs.client_kwargs | {"timeout": timeout}}
        )
        self._url = url
        try:
            self.size: int = self._fs.info(url)["size"] or 0  # 0 means unknown.
        except FileNotFoundError as error:  # fsspec raises this for every kind of failure.
            raise OSError(str(error.__cause__ or error)) from error
        self._etag: str | None = None

    def open(self, seeks: bool) -> BinaryIO:
        return cast(BinaryIO, _ReconnectingFile(self._blocks if seeks else self._stream, self.size))

    def _blocks(self, position: int) -> Any:
        file = self._fs.open(self._url, "rb", size=self.size)
        file.seek(position)
        return file

    def _stream(self, position: int) -> Any:
        """Asks for the rest of the file. A server that sends all of it is read up to `position`."""
        headers = dict(self._fs.kwargs.get("headers", {}))
        if position and self.size:  # A response that is compressed in transit has no known size.
            headers |= {"Range": f"bytes={position}-", "Accept-Encoding": "identity"}
        file = self._fs.open(self._url, "rb", block_size=0, size=self.size, headers=headers)
        try:
            self._check_unchanged(file.r.headers)
            unwanted = 0 if file.r.status == 206 else position
            while unwanted:
                if not (skipped := len(file.read(min(unwanted, 2**20)))):
                    raise ConnectionError("the connection closed early")
                unwanted -= skipped
        except BaseException:
            file.close()
            raise
        return file

    def _check_unchanged(self, headers: Any) -> None:
        """Keeps two versions of the file from being joined. The next run compares the content."""
        if "Content-Encoding" in headers:  # Servers give each encoding a tag of its own.
            return
        etag = headers.get("ETag")
        self._etag = self._etag or etag
        if etag and etag != self._etag:
            raise Incomplete("the input file changed on its server while it was read")


class _ReconnectingFile(io.RawIOBase):
    """After a transient fault, it gets a new file at the same position from `connect`."""

    def __init__(self, connect: Callable[[int], Any], size: int) -> None:
        self._connect, self._size = connect, size
        self._file: Any = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset != self._position:
            self._position = origin + offset
            if self._file is not None:
                self._file.seek(self._position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        # Each read has its own attempts, so a file that keeps advancing never runs out of them.
        data = with_backoff(lambda: self._read(len(buffer))) if len(buffer) else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, size: int) -> bytes:
        if self._file is None and 0 < self._size <= self._position:
            return b""
        try:
            if self._file is None:
                self._file = self._connect(self._position)
            if not (data := self._file.read(size)) and self._position < self._size:
                raise ConnectionError("the connection closed early")
        except Exception:
            self._disconnect()
            raise
        return cast(bytes, data)

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()
