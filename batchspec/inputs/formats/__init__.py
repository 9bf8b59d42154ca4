"""Chooses the reader for each format of input file."""

import posixpath
from collections.abc import Sequence
from typing import Any

from batchspec.inputs.formats.arrow import Arrow, Parquet
from batchspec.inputs.formats.base import FileFormat
from batchspec.inputs.formats.csv import Csv
from batchspec.inputs.formats.json import Json
from batchspec.inputs.formats.openai import OpenAIBatch
from batchspec.inputs.formats.text import PlainText
from batchspec.inputs.options import InputOptions

SUFFIXES = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
# A zip archive is not read. It counts as data so that it is refused, not skipped.
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")


def format_name(file_name: str) -> str | None:
    stem, suffix = posixpath.splitext(file_name.lower())
    return SUFFIXES.get(posixpath.splitext(stem)[1] if suffix in _COMPRESSED else suffix)


def open_format(name: str, options: InputOptions, columns: Sequence[str]) -> FileFormat[Any]:
    """`columns` are the columns that the prompt needs, which help to find a CSV header."""
    if name in ("csv", "tsv"):
        return Csv(options, columns, is_tsv=name == "tsv")
    reason = f"does not apply to {name} input; if that is not the format, set input.format"
    options.refuse("delimiter", reason=reason)
    if name in ("json", "jsonl"):
        return Json(options, lines_only=name == "jsonl")
    if name == "openai":
        return OpenAIBatch(options)
    if name == "text":
        return PlainText(options)
    options.refuse("encoding", "skip_lines", reason=reason)
    return Parquet() if name == "parquet" else Arrow()
