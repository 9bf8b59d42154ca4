"""A folder in an S3 bucket, where a conditional write publishes a file exactly once."""

import errno
import posixpath
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from batchspec.core.errors import BatchspecError
from batchspec.output.stores.s3_path import S3Path

_WRITE_ID = "batchspec-write"  # the key, in an object's metadata, that identifies its write


class S3Store:
    part_bytes = 2**28  # An upload holds two copies in memory, and starts over if it fails.
    readers = 10  # botocore keeps this many connections.

    def __init__(self, root: S3Path) -> None:
        self._root = root

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="batchspec-staging-")

    @property
    def staging(self) -> Path:
        return Path(self._scratch.name)

    def check(self) -> None:
        probe = self._root / f"staging/probe-{uuid.uuid4().hex}"
        try:
            honoured = _create(probe, b"first") and not _create(probe, b"second")
            honoured = honoured and probe.read_bytes() == b"first"
        except FileNotFoundError as error:
            raise BatchspecError(f"cannot write to {self._root}: {error.__cause__}") from error
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            honoured = False
        with suppress(PermissionError):  # Nothing else needs the right to delete.
            probe.call("delete_object")
        if not honoured:
            raise BatchspecError(
                f"the store of {self._root} does not honour conditional writes (If-None-Match), "
                "without which two tasks could commit the same rows"
            )

    def create(self) -> None:
        """A bucket has no folders to create."""

    def list(self, name: str) -> list[str]:
        folder = self._root / name
        try:
            paths = folder.request(lambda fs: fs.ls(str(folder), detail=False))
        except FileNotFoundError:
            return []
        # Some tools mark a folder with an empty object whose key ends in a slash.
        return [own for path in paths if (own := posixpath.basename(path))]

    def publish(self, staged: Path, name: str) -> bool:
        try:
            return _create(self._root / name, staged.read_bytes())
        finally:
            staged.unlink(missing_ok=True)

    def write(self, content: bytes, name: str, check: Callable[[], object] = lambda: None) -> None:
        check()
        (self._root / name).call("put_object", Body=content)


def _create(target: S3Path, content: bytes) -> bool:
    """Write an object unless its key is taken. Returns whether the object is this call's.

    It is one PUT, never a multipart upload: a part is far below the limit of 5 GiB for that.
    So a kill leaves no upload to abort, and the probe has tested the very request that commits.
    """
    write_id = uuid.uuid4().hex
    try:
        target.call("put_object", Body=content, IfNoneMatch="*", Metadata={_WRITE_ID: write_id})
    except FileExistsError:
        # A PUT whose reply was lost is sent again, and then fails on the object that it made.
        metadata = target.call("head_object")["Metadata"]
        return write_id in metadata.values()
    return True
