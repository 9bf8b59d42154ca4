"""Publishes a file exactly once. It uses no locks, since a lock may be local to one node."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchspec.core.errors import BatchspecError


def staging_path(folder: Path, prefix: str) -> Path:
    """A temporary path that no other task uses."""
    return folder / f"{prefix}.{uuid.uuid4().hex}.tmp"


def publish(staged: Path, target: Path) -> bool:
    """Durably give a finished file its name. Returns False if another task took the name first.

    A rename would overwrite the other task's file; a hard link fails instead.
    """
    try:
        _sync(staged)
        os.link(staged, target)
    except OSError as error:
        _refuse_if_unsupported(error, target.parent)
        if not target.exists() and error.errno != errno.EEXIST:
            raise
        # The winner may have removed our file; and NFS can report failure for a link that it made.
        if not (staged.exists() and target.exists() and target.samefile(staged)):
            return False
    finally:
        staged.unlink(missing_ok=True)
    sync_folder(target.parent)
    return True


def check_links(folder: Path) -> None:
    """Refuse a filesystem that cannot link a file into another folder, as `publish` does."""
    with tempfile.TemporaryDirectory(
        dir=folder, prefix=".links", ignore_cleanup_errors=True
    ) as top:
        file, inner = Path(top, "file"), Path(top, "inner")
        file.touch()
        inner.mkdir()
        try:
            os.link(file, inner / "file")
        except OSError as error:
            _refuse_if_unsupported(error, folder)
            if not (inner / "file").exists():
                raise


def _refuse_if_unsupported(error: OSError, folder: Path) -> None:
    if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV):
        raise BatchspecError(
            f"output.dir needs a filesystem with hard links from one folder to another, and "
            f"{folder} has none ({error.strerror})"
        ) from error


@contextmanager
def staged_bytes(content: bytes, staging: Path, prefix: str) -> Iterator[Path]:
    """Yields a synced temporary file to rename over another. It is removed unless renamed."""
    staging.mkdir(exist_ok=True)  # A user may have deleted the folder between runs.
    staged = staging_path(staging, prefix)
    try:
        staged.write_bytes(content)
        _sync(staged)
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def replace_durably(staged: Path, target: Path) -> None:
    _sync(staged)
    staged.replace(target)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Sync a folder if possible: some network mounts cannot, and a parent may be unreadable."""
    try:
        _sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES):
            raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
