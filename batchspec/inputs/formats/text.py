"""Reads a file's bytes as lines of text, and defines the formats that have one row a line."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import Any, BinaryIO, ClassVar, cast

import chardet
import pyarrow as pa
from xopen import xopen

from batchspec.core.digests import file_digest
from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.formats.base import (
    MAX_ROW_SIZE,
    TOO_LARGE,
    Chunk,
    Record,
    RowCounts,
    Scan,
    Wanted,
    parse_all,
    parse_wanted,
)
from batchspec.inputs.options import InputOptions

BLANK = " \t\n\x0b\x0c\xa0\ufeff\x1a"  # Ctrl-Z ends some DOS files.

# Invalid bytes decode to a lone surrogate, which valid text never holds, and so spoil one row.
_INVALID = "\udcff"
_MARK_INVALID = "batchspec.mark_invalid"
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, cast(UnicodeDecodeError, error).end))

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet gives these for a byte-order mark.
_UNICODE = (*_MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# chardet rules out an encoding at its first invalid byte, even after a byte-order mark. The sample
# is short so that a damaged row further on cannot change the answer.
_SAMPLE_BYTES = 64


@dataclass(frozen=True)
class LongLine:
    """Stands for a line over the limit, which is passed over without being held."""

    quotes: int


Line = tuple[int, str | LongLine]  # Numbers start at 1, and the text keeps its line end.


class TextFile:
    """A decompressed and decoded file, in which every line end reads as a line feed."""

    def __init__(self, file: BinaryIO, options: InputOptions) -> None:
        decompressed = xopen(cast(BinaryIO, _Unnamed(_buffered(file))), "rb", threads=0)
        stream = _buffered(decompressed)
        codec, declared = _choose_codec(stream.peek(), options.encoding)
        self.text = TextIOWrapper(stream, codec, _MARK_INVALID)
        self._encoding, self._guessed = codec.removesuffix("-sig"), not declared
        self._valid = self._invalid = 0  # These count only the rows that are not plain ASCII.
        self.skipped = 0
        while self.skipped < (options.skip_lines or 0):
            if not self._line():
                raise BatchspecError(
                    f"it has fewer lines than input.skip_lines={options.skip_lines}"
                )
            self.skipped += 1

    def lines(self, read: str = "") -> Iterator[Line]:
        """Yields the numbered lines. `read` is what the caller has already taken from `text`."""
        *whole, begun = read.split("\n")
        yield from enumerate((f"{line}\n" for line in whole), self.skipped + 1)
        number = self.skipped + len(whole)
        while line := self._line(begun):
            number, begun = number + 1, ""
            yield number, line

    def checked(self, row: str | LongLine) -> str:
        """Returns a row's text, or raises RowError if it is too long or had invalid bytes."""
        if isinstance(row, LongLine):
            raise RowError(TOO_LARGE)
        if not row.isascii():
            if _INVALID in row:
                self._invalid += 1
                raise RowError(
                    f"it has bytes that are not {self._encoding}; "
                    "if the file has another encoding, set input.encoding"
                )
            self._valid += 1
        return row

    def confirm_encoding(self, rows: int) -> None:
        """Refuses a guessed encoding if too many rows were invalid. Call it after the last row."""
        if self._guessed and self._invalid > max(2, self._valid, rows // 100):
            raise BatchspecError(
                f"{self._invalid:,} of its {rows:,} rows are not {self._encoding}. Set "
                "input.encoding to its encoding (cp1252 for Western Windows), or to "
                f"{self._encoding} to make them error rows"
            )

    def _line(self, begun: str = "") -> str | LongLine:
        line = begun + self.text.readline(MAX_ROW_SIZE + 1 - len(begun))
        if len(line) <= MAX_ROW_SIZE or line.endswith("\n"):
            return line
        quotes = line.count('"')
        while not line.endswith("\n") and (line := self.text.readline(2**20)):
            quotes += line.count('"')
        return LongLine(quotes)


def line_records(lines: Iterable[Line]) -> Iterator[Record[str | LongLine]]:
    """Yields a record for each line that is not blank."""
    for number, line in lines:
        if isinstance(line, LongLine):
            yield number, 0, line
        elif line[0] not in BLANK or line.strip(BLANK):
            # Files joined with `cat` keep their byte-order marks.
            yield number, len(line), line.removeprefix("\ufeff").removesuffix("\n")


class _Unnamed(BufferedReader):
    """Hides a file's name, so that xopen tells the compression from the content alone."""

    name = None


def _buffered(stream: Any) -> BufferedReader:
    """A reader on top of this one gets full blocks, however few bytes a server sends at once."""
    return BufferedReader(stream, 2**16)


def _choose_codec(head: bytes, given: str | None) -> tuple[str, bool]:
    """Returns the codec, and whether the user or a byte-order mark declared it."""
    found = chardet.detect(
        head,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_UNICODE,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    # chardet also calls text binary if it has control characters or begins like a magic number.
    is_binary = found["encoding"] is None and b"\0" in head
    if is_binary and (given is None or found["mime_type"] != "application/octet-stream"):
        raise BatchspecError(
            f"it looks like {found['mime_type']}, not text. Unpack an archive, save an Excel "
            "workbook as CSV, or set input.format; if it is text, set input.encoding"
        )
    codec = found["encoding"] or "utf-8"
    if codec in _MARKED:
        if given and _first_character(head, given) != _first_character(head, codec):
            raise BatchspecError(f"input.encoding is {given}, but its byte-order mark says {codec}")
        return codec, True
    if given and not codec.startswith(name := codecs.lookup(given).name):
        codec = f"{name}-le" if name in ("utf-16", "utf-32") else name
    # A mark is dropped even where invalid bytes made chardet ignore it.
    return "utf-8-sig" if codec == "utf-8" else codec, given is not None


def _first_character(head: bytes, codec: str) -> str:
    return head[:8].decode(codec, "replace").lstrip("\ufeff")[:1]


class LineFormat(ABC):
    """The base of the formats that have one row a line and a fixed set of columns."""

    seeks = False
    columns: ClassVar[pa.Schema]

    def __init__(self, options: InputOptions) -> None:
        self._options = options

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return file_digest(file)

    def scan(self, file: BinaryIO) -> Scan[None]:
        text, counts = TextFile(file, self._options), RowCounts()
        for _ in parse_all(line_records(text.lines()), partial(self._check, text), counts):
            pass
        text.confirm_encoding(counts.rows)
        return Scan(counts, self.columns.names, None)

    def schema(self, files: Iterable[tuple[str, None]]) -> pa.Schema:
        return self.columns

    @abstractmethod
    def _check(self, text: TextFile, raw: str | LongLine) -> None:
        """Raises RowError for a malformed line."""


class PlainText(LineFormat):
    """Each line is one prompt."""

    columns = pa.schema({"prompt": pa.string()})

    def _check(self, text: TextFile, raw: str | LongLine) -> None:
        text.checked(raw)

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        return parse_wanted(line_records(text.lines()), wanted, text.checked, _prompt_batch)


def _prompt_batch(prompts: Sequence[str | None]) -> pa.RecordBatch:
    return pa.record_batch([prompts], schema=PlainText.columns)
