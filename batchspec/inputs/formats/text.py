"""Reads a file's bytes as lines of text, and defines the formats that have one row a line."""

import codecs
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import Any, BinaryIO, ClassVar, cast

import chardet
import pyarrow as pa
from xopen import xopen

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.formats.base import (
    MAX_ROW_SIZE,
    TOO_LARGE,
    Chunk,
    FileFormat,
    Opener,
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
_MARKS = tuple("\ufeff".encode(f"utf-{form}") for form in ("32-le", "32-be", 8, "16-le", "16-be"))
_UNKNOWN_TYPE = "application/octet-stream"
_SAMPLE_BYTES = 4096  # chardet looks no further for UTF-16 or UTF-32 without a mark.
# Wide text that is read as UTF-8 has NULs beside its line ends and between its letters. In the
# wrong byte order, its line feeds become the unassigned U+0A00.
_GARBLED = re.compile(r"^\0|\0$|\0.\0|\u0a00")


@dataclass(frozen=True)
class LongLine:
    """Stands for a line over the limit, which is passed over without being held."""

    quotes: int  # A CSV reader needs this count to tell whether the row ends with the line.


class CrLine(str):
    """A line whose CR or CRLF ending was replaced by LF. `written` is the original line."""

    written: str


Line = tuple[int, str | LongLine]  # Numbers start at 1, and the text keeps its line end.


class TextFile:
    """A decompressed and decoded file, in which every line end reads as a line feed."""

    def __init__(self, file: BinaryIO, options: InputOptions, notes_cr: bool = False) -> None:
        """With `notes_cr`, `lines` yields a CrLine where one applies, and `text` keeps its CRs."""
        stream = decompressed(file)
        codec, declared = _choose_codec(stream.peek(), options.encoding)
        self.text = TextIOWrapper(stream, codec, _MARK_INVALID, newline="" if notes_cr else None)
        self._encoding, self._guessed = codec.removesuffix("-sig"), not declared
        self._valid = self._invalid = 0  # These count only the rows that are not plain ASCII.
        self._garbled = 0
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
        if "\0" in row or "\u0a00" in row:
            self._garbled += bool(_GARBLED.search(row))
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
        if self._guessed and 2 * self._garbled >= max(1, rows):
            raise BatchspecError(
                f"its text is garbled when read as {self._encoding}. Set input.encoding to its "
                "encoding, such as utf-16-le or utf-16-be"
            )

    def _line(self, begun: str = "") -> str | LongLine:
        line = begun + self.text.readline(MAX_ROW_SIZE + 1 - len(begun))
        if line.endswith(("\r", "\r\n")):
            noted = CrLine(line.rstrip("\r\n") + "\n")
            noted.written = line
            return noted
        if len(line) <= MAX_ROW_SIZE or line.endswith("\n"):
            return line
        quotes = line.count('"')
        while not line.endswith(("\n", "\r")) and (line := self.text.readline(2**20)):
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


def decompressed(file: BinaryIO) -> BufferedReader:
    return _buffered(xopen(cast(BinaryIO, _Unnamed(_buffered(file))), "rb", threads=0))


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
        # chardet would overrule a byte-order mark if it saw one damaged row after it.
        max_bytes=next((len(mark) for mark in _MARKS if head.startswith(mark)), _SAMPLE_BYTES),
        include_encodings=(*_UNICODE, "ascii"),
        no_match_encoding="utf-8",
        compat_names=False,
    )
    # Text may begin like a magic number, but then it has no zero bytes.
    if found["encoding"] is None and found["mime_type"] != _UNKNOWN_TYPE and b"\0" in head:
        raise BatchspecError(
            f"it looks like {found['mime_type']}, not text. Unpack an archive, save an Excel "
            "workbook as CSV, or set input.format"
        )
    codec = found["encoding"] if found["encoding"] in _UNICODE else "utf-8"
    if codec in _MARKED:
        if given and _first_character(head, given) != _first_character(head, codec):
            raise BatchspecError(f"input.encoding is {given}, but its byte-order mark says {codec}")
        return codec, True
    if given is None:
        return codec, False
    if (name := codecs.lookup(given).name) in ("utf-16", "utf-32"):  # The byte order is still open.
        return codec if codec.startswith(name) else f"{name}-le", False
    return name, True


def _first_character(head: bytes, codec: str) -> str:
    return head[:8].decode(codec, "replace").lstrip("\ufeff")[:1]


class LineFormat(FileFormat[None]):
    """The base of the formats that have one row a line and a fixed set of columns."""

    columns: ClassVar[pa.Schema]

    def __init__(self, options: InputOptions) -> None:
        self._options = options

    def scan(self, open_file: Opener) -> Scan[None]:
        with open_file() as file:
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

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        return parse_wanted(line_records(text.lines()), wanted, text.checked, _prompt_batch)


def _prompt_batch(prompts: Sequence[str | None]) -> pa.RecordBatch:
    return pa.record_batch([prompts], schema=PlainText.columns)
