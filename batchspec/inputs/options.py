"""Where a job's rows come from, and how to read a file that is ambiguous."""

import io
from dataclasses import dataclass
from typing import Annotated

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_ROWS
from batchspec.core.schema import PathText, Rule, Text, one_of, validate, whole

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "openai")
FILE_OPTIONS = ("format", "encoding", "delimiter", "skip_lines")
# These spellings survive a shell and Hydra's parser.
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|"}


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise ValueError(error) from None
    return name


def _delimiter_character(name: str) -> str:
    delimiter = _DELIMITER_NAMES.get(name, name)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("a CSV reader cannot split at it")
    return delimiter


ROW_COUNT = whole(0, MAX_ROWS)
_ENCODING = Rule("the name of a text encoding, such as utf-8 or cp1252", str, after=_text_encoding)
DELIMITER = Rule(
    "comma, semicolon, tab, pipe or one character other than a quote",
    str,
    after=_delimiter_character,
)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    path: PathText | None = None
    dataset: PathText | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    limit: Annotated[int | None, ROW_COUNT] = None
    format: Annotated[Text | None, one_of(*FORMATS)] = None
    encoding: Annotated[Text | None, _ENCODING] = None
    delimiter: Annotated[Text | None, DELIMITER] = None
    skip_lines: Annotated[int | None, ROW_COUNT] = None

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.dataset):
            raise BatchspecError("set one of input.path and input.dataset")
        if self.path:
            self.refuse("subset", "revision", reason="applies to input.dataset, not to input.path")
        else:
            self.refuse(*FILE_OPTIONS, reason="applies to input.path, not to input.dataset")
        validate(self, "input")

    def refuse(self, *names: str, reason: str) -> None:
        """Raises if one of these options is set, since it would have no effect on this input."""
        for name in names:
            if getattr(self, name) is not None:
                raise BatchspecError(f"input.{name} {reason}")
