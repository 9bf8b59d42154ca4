"""The settings of `job=export`, and what its path implies."""

import posixpath
import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import ByteSize, TypeAdapter

from batchspec.core.errors import BatchspecError
from batchspec.core.schema import (
    NON_EMPTY,
    Flag,
    PathText,
    Rule,
    Syntax,
    Text,
    one_of,
    tuple_of,
    validate,
)

_FILE_BYTES = 500 * 10**6
_PARQUET, _JSONL = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_FORMATS = {  # Each has a description, and its usual suffix.
    "parquet": ("Parquet", ".parquet"),
    "jsonl": ("plain JSONL", ".jsonl"),
    "openai": ("plain JSONL in OpenAI's batch format", ".jsonl"),
}
# No export is in these formats, so a file with such a name would not hold what the name promises.
_OTHER_FORMATS = (
    *(".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".xls"),
    *(".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip"),
)
_HUB_REPOSITORY = re.compile(r"hf://datasets/[^/]+/[^/]+/?")
_COLUMNS = tuple_of(
    "a list of different columns, like [id,completion]",
    NON_EMPTY,
    single=str,
    holds=lambda names: 0 < len(names) == len(set(names)),
)
_SIZE = Rule(
    "a size of at least 1KB, like 500MB or 2GiB",
    int,
    {"ge": 1000},
    before=lambda given: TypeAdapter(ByteSize).validate_python(str(given)),
)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    path: Annotated[PathText | None, NON_EMPTY] = None
    # The format is never None once the options are built.
    format: Annotated[Text | None, one_of(*_FORMATS)] = None
    columns: Annotated[tuple[str, ...] | None, _COLUMNS, Syntax.TEXT_LIST] = None
    # SQL is passed on as it was written, as a regular expression is.
    where: Annotated[str | None, NON_EMPTY, Syntax.REGEX] = None
    file_size: Annotated[int | None, _SIZE] = None
    allow_partial: Flag | None = None

    def __post_init__(self) -> None:
        validate(self, "export")
        if self.format is None:
            is_parquet = self._suffix in _PARQUET or _HUB_REPOSITORY.fullmatch(self.path or "")
            object.__setattr__(self, "format", "parquet" if is_parquet else "openai")
        refused = _OTHER_FORMATS + (_JSONL if self.format == "parquet" else _PARQUET)
        if self._suffix in refused:
            kind, own = _FORMATS[str(self.format)]
            raise BatchspecError(
                f"export.path ends in {self._suffix}, but the export is {kind}; name a {own} "
                "file. export.format may be parquet, jsonl or openai"
            )
        for name in ("columns", "where", "file_size") if self.format == "openai" else ():
            if getattr(self, name) is not None:
                raise BatchspecError(
                    f"export.{name} does not apply to OpenAI's batch format; "
                    "set export.format=jsonl or export.format=parquet"
                )
        if self.is_file and self.file_size is not None:
            raise BatchspecError(
                f"export.file_size needs a folder, but export.path names one {self._suffix} file"
            )
        if self.is_file and _HUB_REPOSITORY.fullmatch(self.path or ""):
            raise BatchspecError(f"export.path must name a file inside {self.path} for this format")

    @property
    def is_file(self) -> bool:
        """Whether the export is one file, as opposed to a folder of files with a card."""
        return self.format == "openai" or self._suffix in _PARQUET + _JSONL

    @property
    def file_bytes(self) -> int | None:
        """The size at which the next file begins, or None if there is only one."""
        return None if self.is_file else self.file_size or _FILE_BYTES

    @property
    def _suffix(self) -> str:
        path = self.path or ""
        # A repository's name is no file's name. In a chain of URLs, the first one names the file.
        is_repository = _HUB_REPOSITORY.fullmatch(path)
        return "" if is_repository else posixpath.splitext(path.partition("::")[0])[1].lower()
