"""A path in an S3 bucket, which is read as a local path is and fails with the same errors."""

import errno
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, Self, TypeVar, cast

import fsspec
from fsspec.spec import AbstractBufferedFile

from batchspec.core.errors import BatchspecError
from batchspec.core.retry import http_status, one_line, transient_cause, with_backoff

Result = TypeVar("Result")

# A request costs about as much time as a transfer of this size. So each read fetches this much
# more than it needs, and a smaller object is fetched whole.
_READ_AHEAD_BYTES = 2**20


@dataclass(frozen=True, order=True)
class S3Path:
    """Has the methods of `pathlib.Path` that readers of an output folder use."""

    bucket: str
    key: str  # It has no slash at either end, and is empty for the bucket itself.

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.bucket, posixpath.dirname(self.key))

    def resolve(self) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        """A folder is only a prefix of keys, and does not count."""
        return self.is_file()

    def is_file(self) -> bool:
        if not self.key:
            return False
        try:
            self.call("head_object")
        except FileNotFoundError:
            return False
        return True

    def read_bytes(self) -> bytes:
        # One GET sees one version of an object that is being replaced, and several might not.
        return self.request(lambda fs: bytes(fs.cat_file(str(self), max_concurrency=1)))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        size = self.call("head_object")["ContentLength"]
        cache = "all" if 0 < size <= _READ_AHEAD_BYTES else "readahead"
        file = _Reader(None, self, mode, _READ_AHEAD_BYTES, cache_type=cache, size=size)
        return cast(BinaryIO, file)

    def call(self, operation: str, **parameters: object) -> Any:
        """Run one of S3's operations on this key."""
        parameters |= {"Bucket": self.bucket, "Key": self.key}
        return self.request(lambda fs: fs.call_s3(operation, **parameters))

    def request(self, send: Callable[[fsspec.AbstractFileSystem], Result]) -> Result:
        """Retries `send` after transient faults, and raises any other failure as an OSError.

        Each has an errno. That tells a failure of the store from a damaged file, and a refusal
        from a fault that another run may not meet.
        """
        fs = s3_filesystem()
        try:
            return with_backoff(lambda: send(fs))
        except Exception as error:  # s3fs passes on whatever botocore and aiohttp raise.
            raise OSError(_errno(error), f"{self}: {one_line(error)}") from error


def s3_filesystem() -> fsspec.AbstractFileSystem:
    """The client, which takes its endpoint and credentials from AWS's usual settings."""
    try:
        # Other tasks change the folder at any time, so no listing may be remembered.
        return fsspec.filesystem("s3", use_listings_cache=False)
    except ImportError:
        raise BatchspecError(
            "a folder at s3:// needs s3fs, which the extra batchspec[s3] brings"
        ) from None


def _errno(error: Exception) -> int:
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    status = http_status(error.__cause__ or error)
    if status == 412:  # The only condition that is ever sent is that the key must be new.
        return errno.EEXIST
    if status == 501:
        return errno.ENOSYS
    return errno.EIO if transient_cause(error) else errno.EACCES


class _Reader(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> bytes:
        path: S3Path = self.path
        return path.request(lambda fs: bytes(fs.cat_file(str(path), start=start, end=end)))
