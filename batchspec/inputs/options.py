"""Where a job's rows come from, and how to read a file that is ambiguous."""

import io
from dataclasses import dataclass

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_ROWS, check_choice, check_whole

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "openai")
FILE_OPTIONS = ("format", "encoding", "delimiter", "skip_lines")
# Spellings that survive a shell and Hydra's parser.
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|"}


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    path: str | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    limit: int | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_lines: int | None = None

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.dataset):
            raise BatchspecError("set one of input.path and input.dataset")
        if self.path:
            self.refuse("subset", "revision", reason="applies to input.dataset, not to input.path")
        else:
            self.refuse(*FILE_OPTIONS, reason="applies to input.path, not to input.dataset")
        check_whole("input.limit", self.limit, 0, MAX_ROWS, None)
        check_whole("input.skip_lines", self.skip_lines, 0, MAX_ROWS, None)
        if self.format is not None:
            check_choice("input.format", self.format, FORMATS)
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", delimiter_character(self.delimiter))

    def refuse(self, *names: str, reason: str) -> None:
        """For options that would have no effect on this input."""
        for name in names:
            if getattr(self, name) is not None:
                raise BatchspecError(f"input.{name} {reason}")


def _check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, TypeError, ValueError):
        raise BatchspecError(
            f"input.encoding must name a text encoding, such as utf-8 or cp1252, not {name!r}"
        ) from None


def delimiter_character(given: object) -> str:
    delimiter = _DELIMITER_NAMES.get(given, given) if isinstance(given, str) else ""
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise BatchspecError(
            "input.delimiter must be comma, semicolon, tab, pipe or one character other than a "
            f"quote, not {given!r}"
        )
    return delimiter
