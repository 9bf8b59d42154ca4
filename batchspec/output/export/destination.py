"""The folder that an export goes to, on a mounted filesystem or behind an fsspec URL."""

import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.retry import one_line, transient_cause, with_backoff
from batchspec.output.durable import replace_durably

# A change gives a name the content of a local file or, with None, deletes it.
Change = tuple[str, Path | None]
NOT_A_FILE = -1  # This stands for the size of a folder, or of a link that leads nowhere.


class Destination(Protocol):
    """A folder. Names are relative to it."""

    def sizes(self, *names: str) -> dict[str, int]:
        """Finds the files with these names, and what lies directly in folders with these names."""
        ...

    def open(self, name: str) -> BinaryIO: ...

    def scratch(self) -> AbstractContextManager[Path]:
        """Gives a temporary local folder in which to write the files."""
        ...

    def apply(self, changes: Sequence[Change]) -> None:
        """Makes the changes in order. The first waits until every file has arrived."""
        ...


def _temporary_prefix(export_name: str) -> str:
    """Each export sweeps away what a killed export of the same name left, and nothing else."""
    return f".batchspec-tmp-{digest(export_name)[:8]}-"


class LocalDestination:
    def __init__(self, root: Path, export_name: str) -> None:
        self._root, self._prefix = root, _temporary_prefix(export_name)

    def sizes(self, *names: str) -> dict[str, int]:
        named = (self._root / name for name in names)
        paths = (path for top in named for path in (top.iterdir() if top.is_dir() else [top]))
        return {
            str(path.relative_to(self._root)): path.stat().st_size if path.is_file() else NOT_A_FILE
            for path in paths
            if path.exists() or path.is_symlink()
        }

    def open(self, name: str) -> BinaryIO:
        return (self._root / name).open("rb")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """The folder is on the export's filesystem, so that its files can be renamed."""
        is_new = not self._root.exists()
        self._root.mkdir(exist_ok=True)
        for stale in self._root.glob(f"{self._prefix}*"):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(
                prefix=self._prefix, dir=self._root, ignore_cleanup_errors=True
            ) as folder:
                yield Path(folder)
        finally:
            if is_new and not any(self._root.iterdir()):
                self._root.rmdir()

    def apply(self, changes: Sequence[Change]) -> None:
        for name, source in changes:
            target = self._root / name
            if source is None:
                target.unlink()
            else:
                target.parent.mkdir(exist_ok=True)
                replace_durably(source, target)


class RemoteDestination:
    """A file is uploaded under a hidden name and then moved, since an upload may be cut short."""

    def __init__(self, fs: Any, root: str, export_name: str) -> None:
        if has_magic(root + export_name):  # fsspec would take the path for a pattern.
            raise BatchspecError("export.path: a URL cannot hold *, ? or [")
        self._fs, self._root, self._prefix = fs, root, _temporary_prefix(export_name)

    def sizes(self, *names: str) -> dict[str, int]:
        found = {}
        with self._writing():
            self._fs.invalidate_cache()
            for name in names:
                for info in with_backoff(partial(self._list, self._path(name))):
                    size = info["size"] if info["type"] == "file" else NOT_A_FILE
                    found[posixpath.relpath(f"/{info['name']}", f"/{self._root}")] = size
        return found

    def open(self, name: str) -> BinaryIO:
        return cast(BinaryIO, self._fs.open(self._path(name), "rb"))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with self._writing():
            self._make_folder(self._root)
            with_backoff(lambda: self._fs.pipe_file(self._temporary(), b""))
            self._sweep()
        with tempfile.TemporaryDirectory(prefix="batchspec-export-") as folder:
            yield Path(folder)

    def apply(self, changes: Sequence[Change]) -> None:
        uploads = {source: self._temporary() for _, source in changes if source}
        with self._writing():
            try:
                for file, path in uploads.items():
                    with_backoff(partial(self._fs.put_file, str(file), path))
                for name, source in changes:
                    if source is None:
                        self._fs.rm(self._path(name))
                    else:
                        self._make_folder(posixpath.dirname(self._path(name)))
                        self._fs.mv(uploads[source], self._path(name))
            except BaseException:
                with suppress(Exception):  # The destination may be out of reach.
                    self._sweep()
                raise

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def _temporary(self) -> str:
        return self._path(f"{self._prefix}{uuid.uuid4().hex}")

    def _list(self, path: str) -> list[dict[str, Any]]:
        try:
            info = self._fs.info(path)
        except FileNotFoundError:
            return []
        if info["type"] != "directory":
            return [info]
        # Some tools mark a bucket's folder with an empty object of the folder's own name.
        entries = self._fs.ls(path, detail=True)
        return [entry for entry in entries if entry["name"].strip("/") != path.strip("/")]

    def _make_folder(self, path: str) -> None:
        # A path without a leading slash is in a bucket, where this would only create the bucket.
        if path.startswith("/"):
            self._fs.makedirs(path, exist_ok=True)

    def _sweep(self) -> None:
        self._fs.invalidate_cache()
        for path in self._fs.glob(self._path(f"{self._prefix}*")):
            self._fs.rm(path)

    def _writing(self) -> AbstractContextManager[None]:
        return writing(self._fs.unstrip_protocol(self._root))


@contextmanager
def writing(where: str) -> Iterator[None]:
    """Turns a client's failure into Incomplete if it is transient, and else into a refusal."""
    try:
        yield
    except (Incomplete, BatchspecError):
        raise
    except Exception as error:  # Each filesystem passes on whatever its client raises.
        transient = transient_cause(error)
        message = f"cannot export to {where}: {one_line(transient or error)}"
        raise (Incomplete if transient else BatchspecError)(message) from error
