"""Finds the jobs whose output a new job would read, and checks that they are complete."""

import logging
import posixpath
from collections import Counter
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.output_names import CLUTTER, MANIFEST, PART, STREAM_END
from batchspec.core.retry import reading, with_backoff
from batchspec.inputs.files.listing import is_same_folder
from batchspec.inputs.options import InputOptions
from batchspec.output.folder import check_owner, parse_stream_length, read_footer
from batchspec.output.manifest import Manifest

log = logging.getLogger(__name__)

# Each job's folder maps to its manifest and its shortfall, which is None for a complete job.
_Jobs = dict[str, tuple[Manifest, str | None]]


def check_upstream(options: InputOptions, output: str) -> dict[str, Manifest]:
    """Returns the manifests of the jobs that wrote the input, by their folders.

    Call this before the input is listed, since a job may finish just after a listing.
    """
    path = options.path or str(options.dataset)
    jobs: _Jobs = {}
    is_listed = options.rows is None and (
        not path.startswith(("http://", "https://")) if options.path else Path(path).is_dir()
    )
    if is_listed and options.format in (None, "parquet"):
        with reading(path):
            jobs = with_backoff(lambda: _survey(path, output))
    if options.allow_partial and not jobs:
        raise BatchspecError("input.allow_partial applies only to the folder or parts of a job")
    for folder, (_, shortfall) in jobs.items():
        if shortfall and options.allow_partial:
            log.warning("the input is partial: the job in %s has %s", folder, shortfall)
        elif shortfall:
            raise Incomplete(
                f"the input is the job in {folder}, which is unfinished: it has {shortfall}. "
                "Finish it first, or set input.allow_partial=true to read just those"
            )
    return {folder: manifest for folder, (manifest, _) in jobs.items()}


def _survey(path: str, output: str) -> _Jobs:
    try:
        fs, base = fsspec.url_to_fs(path)
    except ImportError:  # Listing the input names the missing package.
        return {}
    found = {}
    fs.invalidate_cache()
    for file in sorted(_manifests(fs, base.rstrip("/"))):
        folder = posixpath.dirname(file)
        if is_same_folder(output, fs, folder):
            continue
        data = f"{folder}/data"
        if not fs.isdir(data) and isinstance(fs, LocalFileSystem):
            continue
        names = [posixpath.basename(name) for name in fs.glob(f"{data}/*")]
        try:
            manifest = Manifest.from_json(fs.cat_file(file), file)
        except BatchspecError:
            if any(map(PART.fullmatch, names)):
                raise
            continue  # Other tools write files of this name too.
        url = folder if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(folder)
        found[url] = manifest, _shortfall(fs, url, manifest, names)
    return found


def _manifests(fs: fsspec.AbstractFileSystem, base: str) -> list[str]:
    """Lists the manifests of the jobs whose parts, written or not, `base` would name."""
    if fs.isdir(base):
        real = Path(base).resolve().as_posix() if isinstance(fs, LocalFileSystem) else base
        parent, name = posixpath.split(real)
        for file in [f"{base}/{MANIFEST}", *[f"{parent}/{MANIFEST}"] * (name == "data")]:
            if fs.isfile(file):
                return [file]
        nested = (file for file in fs.find(base) if posixpath.basename(file) == MANIFEST)
        return [f for f in nested if not any(s in f.removeprefix(base) for s in ("/.", "/_"))]
    if not has_magic(base) or fs.isfile(base):
        return []
    folders, name = posixpath.split(base)
    matches = (file for file in fs.glob(base) if PART.fullmatch(posixpath.basename(file)))
    datas = set(map(posixpath.dirname, matches))
    if fnmatchcase("part-00000-000000.parquet", name):  # A job may have no part yet.
        datas |= set(fs.glob(base if name == "**" else folders))
    if isinstance(fs, LocalFileSystem):
        datas = {Path(data).resolve().as_posix() for data in datas}
    jobs = (posixpath.dirname(data) for data in datas if posixpath.basename(data) == "data")
    return [file for job in jobs if fs.isfile(file := f"{job}/{MANIFEST}")]


def _shortfall(
    fs: fsspec.AbstractFileSystem, folder: str, manifest: Manifest, names: list[str]
) -> str | None:
    advice = f"job=status output.dir={folder} says what to do"
    rows = Counter[int]()
    for name in names:
        path = f"{folder}/data/{name}"
        if match := PART.fullmatch(name):
            with (
                reading(path),
                fs.open(path, "rb", cache_type="none") as file,
                pq.ParquetFile(file) as part,
            ):
                check_owner(path, read_footer(part), manifest)
                rows[int(match[1])] += part.metadata.num_rows
        elif name.endswith(".parquet") and not CLUTTER.fullmatch(name):
            raise BatchspecError(f"{path} is not a part of that job; {advice}")
    end = f"{folder}/{STREAM_END}"
    streamed = parse_stream_length(fs.cat_file(end), end) if fs.isfile(end) else None
    expected = Counter(
        {s.index: len(manifest.rows_of(s, streamed)) * manifest.samples for s in manifest.shards}
    )
    if rows - expected:
        raise BatchspecError(f"the job in {folder} has repeated or stray rows; {advice}")
    return None if rows == expected else manifest.shortfall(rows.total(), streamed)
