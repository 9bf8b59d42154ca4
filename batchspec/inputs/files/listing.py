"""Finds the files that `input.path` names, their order and their format."""

import json
import logging
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from batchspec.core.errors import BatchspecError
from batchspec.core.output_names import MANIFEST, OWN_ENTRIES, OWN_FILE
from batchspec.core.retry import reading, with_backoff
from batchspec.inputs.files.remote import HttpFile, open_remote
from batchspec.inputs.formats import SUFFIXES, format_name
from batchspec.inputs.options import FORMATS, InputOptions

log = logging.getLogger(__name__)

_SAVED_DATASET, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_PARTITION = re.compile(r"(?<![^/])_[^/]*=[^/]*/")
_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements|metadata)(\.\w+)?"
    r"|(manifest|stream_end|state|dataset_(dict|infos?)|config|info|meta|schema|stats)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    root: str  # Only messages use it.
    sizes: dict[str, int]  # The keys are paths relative to the root, in reading order.
    format: str
    open: Callable[[str, bool], BinaryIO]  # It takes a name, and whether the reader seeks.
    partitioned: bool = False  # It tells whether folders named key=value give columns.
    confirm: Callable[[], None] | None = None  # It raises if no new job should read these files.


def list_files(options: InputOptions, output: Path | str) -> Listing:
    """`output` is the job's own folder, as a path or a URL. Its files are not input."""
    with reading(str(options.path)):
        return with_backoff(lambda: _list(str(options.path), options, str(output)))


def is_saved_dataset(fs: fsspec.AbstractFileSystem, folder: str) -> bool:
    def has(name: str) -> bool:
        return bool(fs.isfile(f"{folder}/{name}"))

    return has(_SAVED_SPLITS) or (has(_SAVED_DATASET) and has("dataset_info.json"))


def _list(path: str, options: InputOptions, output: str) -> Listing:
    try:
        fs, base = fsspec.url_to_fs(path)
    except ImportError as error:  # Its message names the missing package.
        extra = ", and the extra batchspec[http] brings it" * path.startswith("http")
        raise BatchspecError(f"{error}; fsspec needs that for this kind of URL{extra}") from None
    if path.startswith(("http://", "https://")):
        return _list_url(fs, path, options)
    fs.invalidate_cache()  # The files may have changed since this process last listed them.
    base = base.rstrip("/") or base
    if fs.isdir(base) and is_saved_dataset(fs, base):
        return _saved_dataset(fs, base, options)
    _refuse_split(options)
    root, found, kind = _find(fs, base, options, output)
    sizes = {name: _size(fs, root, name, info) for name, info in found.items()}
    partitioned = kind != "openai"  # An OpenAI batch file has a fixed set of columns.
    confirm = partial(_confirm_plain_folder, fs, root, kind) if root == base else None
    return Listing(root, sizes, kind, _opener(fs, root, sizes), partitioned, confirm)


def _list_url(fs: fsspec.AbstractFileSystem, url: str, options: InputOptions) -> Listing:
    """Lists the one file at a URL. Its name omits the query, which changes in a signed URL."""
    _refuse_split(options)
    root, name = posixpath.split(urlsplit(url)._replace(query="", fragment="").geturl())
    file = HttpFile(fs, url)
    kind = _format_of_file(name, options)
    return Listing(root, {name: file.size}, kind, lambda name, seeks: file.open(seeks))


def _saved_dataset(fs: fsspec.AbstractFileSystem, root: str, options: InputOptions) -> Listing:
    if options.format not in (None, "arrow"):
        raise BatchspecError(f"it is a save_to_disk folder, not input.format={options.format}")
    if fs.isfile(f"{root}/{_SAVED_SPLITS}"):
        splits = json.loads(fs.cat_file(f"{root}/{_SAVED_SPLITS}"))["splits"]
        split = options.split or (splits[0] if len(splits) == 1 else None)
        if split not in splits:
            raise BatchspecError(f"it is a DatasetDict; set input.split to one of {splits}")
        root = f"{root}/{split}"
    else:
        _refuse_split(options)
    files = json.loads(fs.cat_file(f"{root}/{_SAVED_DATASET}"))["_data_files"]
    sizes = {file["filename"]: fs.size(f"{root}/{file['filename']}") for file in files}
    return Listing(root, sizes, "arrow", _opener(fs, root, sizes))


def _find(
    fs: fsspec.AbstractFileSystem, base: str, options: InputOptions, output: str
) -> tuple[str, dict[str, Any], str]:
    """Returns the root folder, fsspec's details of each data file by name, and the format."""
    if fs.isfile(base):
        root, name = posixpath.split(base)
        return root, {name: fs.info(base)}, _format_of_file(name, options)
    is_folder, pattern = fs.isdir(base), ""
    if is_folder:
        is_output = fs.isfile(f"{base}/{MANIFEST}") and fs.isdir(f"{base}/data")
        root = f"{base}/data" if is_output and not is_same_folder(output, fs, base) else base
        paths = fs.find(root, detail=True)
    elif has_magic(base):
        parts = base.split("/")
        first = next(i for i, part in enumerate(parts) if has_magic(part))
        root, pattern = "/".join(parts[:first]), "/".join(parts[first:])
        paths = fs.glob(base, detail=True)
    else:
        raise BatchspecError("there is no such file or folder")
    is_ours = _own_output(output, fs, root)
    files = {
        name: info
        for path, info in sorted(paths.items())
        if info["type"] != "directory" and not is_ours(name := path.removeprefix(root).lstrip("/"))
    }
    found = {n: info for n, info in files.items() if _is_hidden(pattern) or not _is_hidden(n)}
    if not any(map(format_name, found)):  # A partition's key may start with an underscore.
        found |= {n: info for n, info in files.items() if not _is_hidden(_PARTITION.sub("", n))}
    names, kind = _data_files(list(found), options, is_folder, posixpath.basename(pattern))
    if is_folder:
        _refuse_stray_output(names, list(found))
    return root, {name: found[name] for name in names}, kind


def _data_files(
    found: list[str], options: InputOptions, is_folder: bool, pattern: str
) -> tuple[list[str], str]:
    # A glob that spells out a side file's name asks for it.
    names = [n for n in found if (own := posixpath.basename(n)) == pattern or not _is_side(own)]
    if options.format is None:
        names = [name for name in names if format_name(name)]
    elif is_folder:
        kind = "jsonl" if options.format == "openai" else options.format
        names = [name for name in names if format_name(name) == kind] or names
    if not names:
        raise BatchspecError(
            f"it names no input file. Those end in {', '.join(SUFFIXES)}, or need input.format; "
            "the job's own output does not count"
        )
    kinds = {options.format or str(format_name(name)): name for name in reversed(names)}
    if len(kinds) > 1:
        (kind, one), (_, other), *_ = sorted(kinds.items())
        hint = f", or input.format={kind}" if is_folder else ""
        raise BatchspecError(
            f"it mixes formats, as in {one} and {other}. Choose one with a glob that ends like "
            f"*{''.join(Path(one).suffixes[-2:])}{hint}"
        )
    if passed := sorted(set(found) - set(names)):
        more = f" and {len(passed) - 5:,} more" if len(passed) > 5 else ""
        log.info("not reading %s%s as input", ", ".join(passed[:5]), more)
    return names, next(iter(kinds))


def _refuse_stray_output(names: list[str], found: list[str]) -> None:
    folders = [name.removesuffix(MANIFEST) for name in found if name.endswith(f"/{MANIFEST}")]
    parts = tuple(f"{folder}data/part-" for folder in folders)
    outputs = [name for name in names if name.startswith(parts)]
    if 0 < len(outputs) < len(names):
        raise BatchspecError(
            f"it holds another job's output, {outputs[0]}, beside other data. Choose with a glob"
        )


def is_same_folder(output: str, fs: fsspec.AbstractFileSystem, folder: str) -> bool:
    return _resolved(output) == _resolved(_url(fs, folder))


def _own_output(output: str, fs: fsspec.AbstractFileSystem, root: str) -> Callable[[str], bool]:
    """Returns a test of whether a name under `root` belongs to this job's output."""
    output, folder = _resolved(output), _resolved(_url(fs, root))
    # Where the input lies in the output folder, only the job's own entries are left out.
    ours = [f"{output}{entry}/" for entry in OWN_ENTRIES] if folder.startswith(output) else [output]

    def is_ours(name: str) -> bool:
        path = folder + name
        is_own_file = path.startswith(output) and OWN_FILE.fullmatch(path, len(output))
        return bool(is_own_file) or f"{path}/".startswith(tuple(ours))

    return is_ours


def _url(fs: fsspec.AbstractFileSystem, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else str(fs.unstrip_protocol(path))


def _resolved(folder: str) -> str:
    """One spelling for each folder, which ends in a slash."""
    return posixpath.join(folder if "://" in folder else Path(folder).resolve(), "")


def _format_of_file(name: str, options: InputOptions) -> str:
    if kind := options.format or format_name(name):
        return kind
    if name.lower().endswith((".xlsx", ".xls", ".ods")):
        raise BatchspecError("spreadsheets are not read; save the sheet as CSV")
    raise BatchspecError(
        f"its name does not end in {', '.join(SUFFIXES)}; "
        f"set input.format to one of {', '.join(FORMATS)}"
    )


def _refuse_split(options: InputOptions) -> None:
    options.refuse("split", reason="applies only to input.dataset and to a saved DatasetDict")


def _is_side(name: str) -> bool:
    return bool(_SIDE_FILE.fullmatch(name))


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "_", "~$")) for part in name.split("/"))


def _size(fs: fsspec.AbstractFileSystem, root: str, name: str, info: dict[str, Any]) -> int:
    return int(fs.size(posixpath.join(root, name)) if info.get("islink") else info["size"])


def _opener(
    fs: fsspec.AbstractFileSystem, root: str, sizes: dict[str, int]
) -> Callable[[str, bool], BinaryIO]:
    if isinstance(fs, LocalFileSystem):
        return lambda name, seeks: fs.open(posixpath.join(root, name), "rb")
    return lambda name, seeks: open_remote(fs, posixpath.join(root, name), sizes[name])


def _confirm_plain_folder(fs: fsspec.AbstractFileSystem, folder: str, kind: str) -> None:
    """Refuses a folder whose listed files are not the rows that other tools would show."""
    for name, table_format in _TABLE_LOGS.items():
        if fs.isdir(f"{folder}/{name}"):
            raise BatchspecError(
                f"it is a {table_format} table, whose files also hold deleted and outdated rows. "
                "Export the table to Parquet"
            )
    if not isinstance(fs, LocalFileSystem):
        return
    for path, info in fs.find(folder, detail=True).items():
        is_link = info["islink"] and not _is_hidden(path.removeprefix(folder))
        if is_link and any(format_name(file.name) == kind for file in Path(path).rglob("*")):
            raise BatchspecError(
                f"{path} is a link to a folder, which is not followed. Link its files instead, "
                "or leave it out with a glob"
            )
