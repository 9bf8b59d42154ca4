"""Gives an export's files their names. It replaces an earlier export, and never anything else."""

import json
import posixpath
from collections.abc import Sequence
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.output_names import CLUTTER
from batchspec.output.card.text import INTERRUPTED_EXPORT
from batchspec.output.export.destination import (
    NOT_A_FILE,
    Change,
    Destination,
    LocalDestination,
    RemoteDestination,
    writing,
)
from batchspec.output.export.files import EXPORT_KEY

_CARD, _DATA, _RECORD = "README.md", "data", ".batchspec-export.json"
_OPENAI_START = b'{"id": "batch_req_'
# A mark tells a file of ours from another of its name: a data file's size, or the card's digest.
_Mark = int | str


class FileTarget:
    """An export that is one file. Its own content shows whether it is an earlier export."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.destination, self._name = _open_destination(path, is_file=True)
        self._check()

    def publish(self, file: Path) -> None:
        self._check()
        self.destination.apply([(self._name, file)])

    def _check(self) -> None:
        found = self.destination.sizes(self._name)
        size = found.get(self._name, NOT_A_FILE)
        if found and (size == NOT_A_FILE or (size and not self._is_export())):
            unmarked = self._name.lower().endswith(".jsonl") and size != NOT_A_FILE
            raise BatchspecError(
                f"{self._path} exists, and is not known to be an earlier export"
                + " (plain JSONL rows carry no mark)" * unmarked
                + "; delete it, or set export.path to a new file"
            )

    def _is_export(self) -> bool:
        with writing(self._path), self.destination.open(self._name) as file:
            if file.read(len(_OPENAI_START)) == _OPENAI_START:
                return True
            try:
                return EXPORT_KEY in (pq.read_metadata(file).metadata or {})
            except pa.ArrowInvalid:
                return False


class FolderTarget:
    """An export that is a card and a folder of data files. A hidden record lists them as ours.

    The record is written first, and lists the old files with the new, so that an export that is
    killed at any point can be run again. While data files are replaced, the card says so and names
    no data that exists.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.destination, _ = _open_destination(path, is_file=False)
        self._earlier_files()

    def publish(self, files: Sequence[Path], suffix: str, card: str, scratch: Path) -> None:
        def staged(name: str, content: str) -> Path:
            (scratch / name).write_bytes(content.encode(errors="backslashreplace"))
            return scratch / name

        data = {
            f"{_DATA}/train-{index:05d}-of-{len(files):05d}.{suffix}": file
            for index, file in enumerate(files)
        }
        sizes = {name: file.stat().st_size for name, file in data.items()}
        pending, final = staged("pending.tmp", INTERRUPTED_EXPORT), staged("card.tmp", card)
        earlier = self._earlier_files()
        cards = [(_CARD, digest(path.read_bytes())) for path in (pending, final)]
        record = json.dumps({"files": [*earlier.items(), *sizes.items(), *cards]})
        changes: list[Change] = [(_RECORD, staged("record.tmp", record)), (_CARD, pending)]
        changes += [(name, None) for name in earlier if name != _CARD]
        self.destination.apply([*changes, *data.items(), (_CARD, final)])
        if self._sizes(_DATA) != sizes:
            raise Incomplete(f"{self._path} does not hold the files that were just exported to it")

    def _earlier_files(self) -> dict[str, _Mark]:
        """The card and the data files that are there now. It raises if any is not an export's."""
        sizes = self._sizes(_CARD, _DATA, _RECORD)
        marks = dict[str, _Mark](sizes)
        if sizes.get(_CARD, NOT_A_FILE) != NOT_A_FILE:
            marks[_CARD] = digest(self._read(_CARD))
        ours = []
        if marks.pop(_RECORD, None) is not None:
            try:
                ours = [(name, mark) for name, mark in json.loads(self._read(_RECORD))["files"]]
            except (ValueError, KeyError, TypeError):
                raise self._refusal(_RECORD) from None
        for name, mark in marks.items():
            if (name, mark) not in ours:
                raise self._refusal(name)
        return marks

    def _sizes(self, *names: str) -> dict[str, int]:
        sizes = self.destination.sizes(*names).items()
        return {n: size for n, size in sizes if not CLUTTER.fullmatch(posixpath.basename(n))}

    def _read(self, name: str) -> bytes:
        with writing(self._path), self.destination.open(name) as file:
            return file.read()

    def _refusal(self, name: str) -> BatchspecError:
        return BatchspecError(
            f"{self._path} holds {name}, which no export wrote, or which was edited since; "
            "move it away, or set export.path to a new folder"
        )


def _open_destination(path: str, is_file: bool) -> tuple[Destination, str]:
    """Returns the folder that holds the export's files, and a single file's name in it."""
    if path.startswith(("http://", "https://")):
        raise BatchspecError(
            "export.path cannot be a web address; a Hub dataset is written hf://datasets/OWNER/NAME"
        )
    if path.startswith("hf://") and not path.startswith("hf://buckets/"):
        from batchspec.output.export.hub import HubDestination

        root, name = posixpath.split(path) if is_file else (path, "")
        return HubDestination(root), name
    if "://" in path:
        with writing(path):
            fs, path = fsspec.url_to_fs(path)
        if not isinstance(fs, LocalFileSystem):
            root, name = posixpath.split(path) if is_file else (path.rstrip("/"), "")
            return RemoteDestination(fs, root, name), name
    local = Path(path)
    if not local.parent.is_dir():
        hint = f". A Hub dataset is written hf://datasets/{path}" * (path.count("/") == 1)
        raise BatchspecError(
            f"export.path: there is no folder {local.parent}{hint * (not is_file)}"
        )
    if local.is_dir() if is_file else local.exists() and not local.is_dir():
        raise BatchspecError(
            f"export.path: {local} is a {'folder' if is_file else 'file'}, but this export is "
            f"{'one file. Set export.format for a folder of files' if is_file else 'a folder'}"
        )
    name = local.name if is_file else ""
    return LocalDestination(local.parent if is_file else local, name), name
