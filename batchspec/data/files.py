"""Finds a job's input files, plans them, and reads a shard's rows from them."""

import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from glob import has_magic
from pathlib import Path
from typing import BinaryIO

import fsspec
import pyarrow as pa

from batchspec.data.columns import conform, unify
from batchspec.data.formats import format_of, is_data_file
from batchspec.data.formats.protocol import Chunk, Wanted
from batchspec.data.plan import InputFile, InputPlan
from batchspec.errors import BatchspecError

_PLANNING_THREADS = 8  # planning waits for storage, not for the CPU
MANIFEST = "manifest.json"


class Files:
    """Files under one root, on any filesystem that fsspec knows."""

    def __init__(self, root: str) -> None:
        self._root = root
        try:
            self._fs, self._base = fsspec.url_to_fs(root)
        except (ImportError, ValueError) as error:
            raise BatchspecError(f"cannot open {root}: {error}") from error

    @classmethod
    def find(cls, path: str, output: Path) -> tuple["Files", dict[str, int]]:
        """The files that a file, folder or glob names, with their sizes, in reading order."""
        files = cls(path)
        fs, base = files._fs, files._base.rstrip("/")
        with _naming(path):
            if fs.isfile(base):
                found = {base: fs.info(base)}
                root = posixpath.dirname(base)
            elif fs.isdir(base):
                root = f"{base}/data" if _is_output(fs, base) else base
                found = fs.find(root, detail=True)
                found = {name: info for name, info in found.items() if _visible(name, root)}
            else:
                found = fs.glob(base, detail=True) if has_magic(base) else {}
                root = "/".join(base.split("/")[: _first_magic(base)])
            ours = fs.unstrip_protocol(f"{output.absolute()}/") if "file" in fs.protocol else "\0"
            sizes = {
                name.removeprefix(root).lstrip("/"): fs.size(name)
                if info.get("islink")
                else info["size"]
                for name, info in sorted(found.items())
                if info["type"] != "directory"
                and not fs.unstrip_protocol(name).startswith(f"{ours}data/")
            }
        if not sizes:
            raise BatchspecError(f"input.path={path} names no input file")
        files._root, files._base = fs.unstrip_protocol(root), root
        return files, sizes

    def plan(self, sizes: dict[str, int]) -> InputPlan:
        def inspect(name: str) -> tuple[InputFile, pa.Schema]:
            with self._open(name) as file:
                fingerprint = format_of(name).fingerprint(file, sizes[name])
                file.seek(0)
                rows, schema = format_of(name).inspect(file)
            return InputFile(name, sizes[name], rows, fingerprint), schema

        files, schema = [], None
        with ThreadPoolExecutor(_PLANNING_THREADS) as pool:
            for file, own in pool.map(inspect, sizes):
                files.append(file)
                schema = unify(schema, own, file.name)
        return InputPlan(schema, tuple(files))

    def differences(self, plan: InputPlan, sizes: dict[str, int], rows: range) -> list[str]:
        """Names and sizes are compared for every file, and content for those that hold `rows`."""
        planned = {file.name: file.size for file in plan.files or ()}
        found = [f"the input file {name} is gone" for name in planned if name not in sizes]
        found += [f"the input file {name} is new" for name in sizes if name not in planned]
        changed = [name for name in sizes if planned.get(name, sizes[name]) != sizes[name]]
        if not found and not changed:
            for _, own in _overlapping(plan, lambda a, b: a < rows.stop and b > rows.start):
                with self._open(own.name) as file:
                    changed += [own.name] * _differs(file, own)
        return found + [f"the input file {name} has changed" for name in changed]

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        for first, planned in _overlapping(plan, wanted):

            def wanted_here(start: int, stop: int, first: int = first) -> bool:
                return wanted(first + start, first + stop)

            with self._open(planned.name) as file:
                if _differs(file, planned):
                    raise BatchspecError("it has changed since the job was planned")
                file.seek(0)
                for chunk in format_of(planned.name).read(file, plan.schema, wanted_here):
                    if wanted_here(chunk.start, chunk.start + len(chunk.batch)):
                        batch = conform(chunk.batch, plan.schema)
                        yield replace(chunk, start=first + chunk.start, batch=batch)

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = posixpath.join(self._base, name)
        with _naming(path), self._fs.open(path, "rb") as file:
            yield file


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise BatchspecError(f"cannot read {path}: {error}") from error


def _differs(file: BinaryIO, planned: InputFile) -> bool:
    return format_of(planned.name).fingerprint(file, planned.size) != planned.fingerprint


def _overlapping(plan: InputPlan, wanted: Wanted) -> Iterator[tuple[int, InputFile]]:
    first = 0
    for file in plan.files or ():
        if file.rows and wanted(first, first + file.rows):
            yield first, file
        first += file.rows


def _is_output(fs: fsspec.AbstractFileSystem, folder: str) -> bool:
    return bool(fs.isfile(f"{folder}/{MANIFEST}") and fs.isdir(f"{folder}/data"))


def _visible(path: str, root: str) -> bool:
    parts = path.removeprefix(root).strip("/").split("/")
    return is_data_file(path) and not any(part.startswith((".", "_")) for part in parts)


def _first_magic(pattern: str) -> int:
    return next((i for i, part in enumerate(pattern.split("/")) if has_magic(part)), 0)
