"""Where a job's rows come from, and how to read a file that is ambiguous."""

import io
from dataclasses import dataclass
from typing import Annotated

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_ROWS
from batchspec.core.schema import Flag, PathText, Rule, Text, one_of, validate, whole

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "openai")
FILE_OPTIONS = ("format", "encoding", "delimiter", "skip_lines")
# These spellings survive a shell and Hydra's parser.
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|"}


def _is_text_encoding(name: str) -> bool:
    try:
        return bool(io.TextIOWrapper(io.BytesIO(), name))
    except LookupError:
        return False


_ENCODING = Rule("a text encoding's name, such as utf-8 or cp1252", str, holds=_is_text_encoding)
DELIMITER = Rule(
    "comma, semicolon, tab, pipe or one character other than a quote",
    str,
    before=lambda given: _DELIMITER_NAMES.get(str(given), given),
    holds=lambda character: len(character) == 1 and character not in '"\r\n',
)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    path: PathText | None = None
    dataset: PathText | None = None
    rows: Annotated[int | None, whole(0, MAX_ROWS)] = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    limit: Annotated[int | None, whole(0, MAX_ROWS)] = None
    format: Annotated[Text | None, one_of(*FORMATS)] = None
    encoding: Annotated[Text | None, _ENCODING] = None
    delimiter: Annotated[Text | None, DELIMITER] = None
    skip_lines: Annotated[int | None, whole(0, MAX_ROWS)] = None
    allow_partial: Flag = False

    def __post_init__(self) -> None:
        if bool(self.path) + bool(self.dataset) + (self.rows is not None) != 1:
            raise BatchspecError("set one of input.path, input.dataset and input.rows")
        if self.rows is not None:
            self.refuse(
                "subset", "split", "revision", *FILE_OPTIONS, reason="does not apply to input.rows"
            )
        elif self.path:
            self.refuse("subset", "revision", reason="applies to input.dataset, not to input.path")
        else:
            self.refuse(*FILE_OPTIONS, reason="applies to input.path, not to input.dataset")
        validate(self, "input")

    def refuse(self, *names: str, reason: str) -> None:
        """Raises if one of these options is set, since it would have no effect on this input."""
        for name in names:
            if getattr(self, name) is not None:
                raise BatchspecError(f"input.{name} {reason}")
