"""From a file's bytes to its lines: gzip, the encoding, line ends and the limit on length."""

import codecs
import gzip
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from typing import BinaryIO, cast

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.formats.batching import Record
from batchspec.inputs.formats.peek import peek
from batchspec.inputs.formats.protocol import MAX_ROW_SIZE, TOO_LARGE
from batchspec.inputs.options import InputOptions

BLANK = " \t\n\x0b\x0c\xa0\ufeff\x1a"  # Ctrl-Z ends some DOS files

# Invalid bytes decode to a lone surrogate, which valid text never holds, and so spoil one row.
_INVALID = "\udcff"
_MARK_INVALID = "batchspec.mark_invalid"
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, cast(UnicodeDecodeError, error).end))

_BOMS = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")  # UTF-32's begins as UTF-16's
_NOT_TEXT = {
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; decompress it, or use gzip",
    b"\xfd7zXZ\x00": "it is compressed with xz; decompress it, or use gzip",
    b"BZh91AY&SY": "it is compressed with bzip2; decompress it, or use gzip",
    b"PK\x03\x04": "it is a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is an Office document; save it as CSV",
    b"PAR1\x15": "it is a Parquet file; set input.format=parquet",
}


@dataclass(frozen=True)
class LongLine:
    """Stands for a line over the limit, which is passed over without being held."""

    quotes: int


Line = tuple[int, str | LongLine]  # its number from 1, and its text with its line end


class TextFile:
    """Every line end reads as a line feed."""

    def __init__(self, file: BinaryIO, options: InputOptions) -> None:
        head, stream = peek(file)
        if head.startswith(b"\x1f\x8b"):
            head, stream = peek(gzip.GzipFile(fileobj=stream))
        for magic, problem in _NOT_TEXT.items():
            if head.startswith(magic):
                raise BatchspecError(problem)
        marked = next((name for name in _BOMS if head.startswith("\ufeff".encode(name))), None)
        self._encoding = _encoding(head, marked, options.encoding)
        self._guessed = marked is None and options.encoding is None
        self._valid = self._invalid = 0  # rows that are not plain ASCII
        if marked:
            stream.read(len("\ufeff".encode(marked)))
        self.text = TextIOWrapper(stream, self._encoding, _MARK_INVALID)
        self.skipped = 0
        while self.skipped < (options.skip_lines or 0):
            if not self._line():
                raise BatchspecError(
                    f"it has fewer lines than input.skip_lines={options.skip_lines}"
                )
            self.skipped += 1

    def lines(self, read: str = "") -> Iterator[Line]:
        """`read` is what the caller has already taken from `text`."""
        *whole, begun = read.split("\n")
        yield from enumerate((f"{line}\n" for line in whole), self.skipped + 1)
        number = self.skipped + len(whole)
        while line := self._line(begun):
            number, begun = number + 1, ""
            yield number, line

    def checked(self, row: str | LongLine) -> str:
        """The text of a row that is within the limit and had valid bytes."""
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
        """Call it once every row is checked: it tells a few damaged rows from a wrong guess."""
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
    """A row for each line that is not blank."""
    for number, line in lines:
        if isinstance(line, LongLine):
            yield number, 0, line
        elif line[0] not in BLANK or line.strip(BLANK):
            # Files joined with `cat` keep their byte-order marks.
            yield number, len(line), line.removeprefix("\ufeff").removesuffix("\n")


def _encoding(head: bytes, marked: str | None, given: str | None) -> str:
    if given is None:
        return marked or _wide_encoding(head) or "utf-8"
    name = codecs.lookup(given).name.removesuffix("-sig")
    if marked and not marked.startswith(name):
        raise BatchspecError(f"input.encoding is {given}, but its byte-order mark says {marked}")
    if name in ("utf-16", "utf-32"):  # these leave the byte order open
        return marked or max(f"{name}-le", f"{name}-be", key=lambda e: _ascii_count(head, e))
    return name


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark shows in the zero bytes of its ASCII characters."""
    if not (zeros := head.count(0)):
        return None
    for name in ("utf-32-le", "utf-32-be"):
        if "\ufffd" not in head.decode(name, "replace")[:-1]:
            return name
    name = max("utf-16-le", "utf-16-be", key=lambda e: _ascii_count(head, e))
    mostly_ascii = 8 * _ascii_count(head, name) >= len(head)
    # Text in other scripts has few zeros, but one beside each line end. A stray NUL has not.
    line_ends = head.decode(name, "replace").count("\n")
    other_script = 0 < line_ends <= zeros and 4 * line_ends > head.count(b"\n")
    return name if mostly_ascii or other_script else None


def _ascii_count(head: bytes, encoding: str) -> int:
    return len(head.decode(encoding, "ignore").replace("\0", "").encode("ascii", "ignore"))
