"""CSV and TSV. Every cell is a string, exactly as it was written."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.columns import normalize_name, unify_schemas
from batchspec.inputs.formats.base import (
    MAX_COLUMNS,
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
from batchspec.inputs.formats.text import BLANK, CrLine, Line, LongLine, TextFile
from batchspec.inputs.formats.tsv_quoting import is_unquoted, quoting_signs
from batchspec.inputs.options import InputOptions

log = logging.getLogger(__name__)

_MAX_LINES = 10**6  # It bounds a row, since short lines take far more memory than their size.
_SAMPLE_LINES = 100
_SAMPLE_SIZE = 2**20
Cells = list[str] | str  # A row that cannot be split has the reason in place of its cells.

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # A one-column file uses this noncharacter, so commas stay in cells.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_TITLE_LINES = 3
# A plan records one of three dialects for each file. With None, which is how plans of version 1
# read every file, all line ends become LF. In the exact dialect, a quoted cell keeps its CRs if
# rows end in LF, and a space within a quoted name is no sign of padding. In the unquoted dialect,
# a quote is plain text.
_EXACT, _UNQUOTED = "exact", "unquoted"


@dataclass(frozen=True)
class Header:
    """A row near the top of a file that may be its header, as one delimiter splits it."""

    delimiter: str
    cells: list[str]
    start: int  # The header takes up lines[start:stop].
    stop: int

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip(BLANK) for cell in self.cells]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


class Csv(FileFormat[pa.Schema]):
    """`needed` are the columns that the prompt reads, which help to find the header."""

    def __init__(self, options: InputOptions, needed: Sequence[str], is_tsv: bool) -> None:
        self._options, self._needed, self._is_tsv = options, needed, is_tsv
        # The csv module has only this process-wide limit, so it is raised and never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))

    def scan(self, open_file: Opener) -> Scan[pa.Schema]:
        with open_file() as file:
            dialect = _UNQUOTED if self._is_unquoted(TextFile(file, self._options)) else _EXACT
        with open_file() as file:
            text, counts = TextFile(file, self._options, notes_cr=True), RowCounts()
            if (table := self._table(text, dialect)) is None:
                return Scan(counts, [], pa.schema([]))
            if table.title:
                log.info("passing over the text above a header, from %r", table.title[:80])
            # Spreadsheets save empty columns beside the table.
            unused = {i for i, name in enumerate(table.header.names) if not name}
            for cells in parse_all(table.records(), table.parse, counts):
                if unused:
                    unused = {i for i in unused if not cells[i].strip(BLANK)}
        text.confirm_encoding(counts.rows)
        names = [name for i, name in enumerate(table.names) if i not in unused]
        schema = pa.schema((name, pa.string()) for name in names)
        # Plans that give the same rows must be equal, so a dialect is recorded only if it matters.
        return Scan(counts, names, schema, dialect if table.dialect_matters else None)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify_schemas(files)

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        if table := self._table(TextFile(file, self._options, notes_cr=True), dialect):
            yield from parse_wanted(table.records(), wanted, table.parse, table.batch)

    def _is_unquoted(self, text: TextFile) -> bool:
        if self._options.format == "csv" or (table := self._table(text, None)) is None:
            return False
        delimiter = table.header.delimiter
        if delimiter != "\t" and not (delimiter == _NO_DELIMITER and self._is_tsv):
            return False
        signs = quoting_signs(table.header_line, table.body, table.widths)
        return is_unquoted(signs, declared=self._options.format == "tsv")

    def _table(self, text: TextFile, dialect: str | None) -> "_Table | None":
        lines, sample, size = text.lines(), list[Line](), 0
        for number, line in lines:
            if sample or isinstance(line, LongLine) or line.strip(BLANK):
                sample.append((number, line))
            size += len(line) if sample and isinstance(line, str) else 0
            if len(sample) == _SAMPLE_LINES or size > _SAMPLE_SIZE:
                break
        if not sample:
            return None
        if isinstance(sample[0][1], LongLine):
            raise BatchspecError(f"line {sample[0][0]}: {TOO_LARGE}")
        texts = [line[:_SAMPLE_SIZE] if isinstance(line, str) else "\n" for _, line in sample]
        if (header := find_header(texts, sample[0][0], self._options, self._needed)) is None:
            return None
        keeps_cr = dialect == _EXACT and not isinstance(sample[header.stop - 1][1], CrLine)
        return _Table(text, header, texts, chain(sample[header.stop :], lines), dialect, keeps_cr)


class _Table:
    """Splits the lines below a file's header into rows. `sample` is the file's first lines.

    `dialect_matters` becomes true once `dialect` has read something differently from None.
    """

    def __init__(
        self,
        text: TextFile,
        header: Header,
        sample: list[str],
        body: Iterator[Line],
        dialect: str | None,
        keeps_cr: bool,
    ) -> None:
        self._keeps_cr, self.dialect_matters = keeps_cr, dialect == _UNQUOTED
        self._text, self.header, self.body = text, header, body
        self.header_line, self._quoting = sample[header.start], dialect != _UNQUOTED
        self._returned: deque[Line] = deque()  # Lines swallowed by a bad quote are read again.
        self._written = header.names
        if len(self._written) > MAX_COLUMNS:
            raise BatchspecError(f"it has more than {MAX_COLUMNS:,} columns")
        try:
            text.checked("".join(self._written))
        except RowError as error:
            raise BatchspecError(f"its header: {error}") from None
        self.names = [name or f"column_{i + 1}" for i, name in enumerate(self._written)]
        self._least = max(i + 1 for i, name in enumerate(self._written) if name)
        self.widths = range(self._least, len(self.names) + 1)
        above = (line.strip(BLANK + header.delimiter) for line in sample[: header.start])
        self.title = next((line for line in above if line and "sep=" not in line.lower()), None)
        # Spaces after a delimiter are padding only if the header and the first row both have them.
        below = next((line for line in sample[header.stop :] if line.strip(BLANK)), "")
        self._padded = (
            self._quoting
            and header.delimiter != " "
            and all(
                line.partition(header.delimiter)[2].startswith(" ")
                for line in (sample[header.start], below)
            )
        )
        if self._padded and dialect == _EXACT:
            names = next(csv.reader([self.header_line], delimiter=header.delimiter))
            self._padded = "".join(names[1:2]).startswith(" ")
            self.dialect_matters = not self._padded

    def records(self) -> Iterator[Record[Cells]]:
        delimiter = self.header.delimiter
        while first := self._next_line():
            number, line = first
            if isinstance(line, LongLine):
                if self._quoting and line.quotes % 2:
                    raise BatchspecError(f"line {number}: {TOO_LARGE}, and its end is unclear")
                yield number, 0, TOO_LARGE
            elif (self._quoting and '"' in line) or self._padded:
                if (record := self._quoted(number, line)) is not None:
                    yield record
            elif line.strip(BLANK + delimiter):
                yield number, len(line), line.removesuffix("\n").split(delimiter)

    def parse(self, cells: Cells) -> list[str]:
        if isinstance(cells, str):
            raise RowError(cells)
        self._text.checked("".join(cells))
        width = len(self.names)
        if len(cells) != width:
            if len(cells) < self._least or "".join(cells[width:]).strip(BLANK):
                raise RowError(f"it has {len(cells)} cells, but the header has {self._least}")
            cells = (cells + [""] * width)[:width]
        if width > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == self.header.cells:
            raise RowError("it repeats the header")  # Files joined with `cat` do this.
        return cells

    def batch(self, rows: Sequence[list[str] | None]) -> pa.RecordBatch:
        missing = [None] * len(self.names)
        columns = zip(*(row or missing for row in rows), strict=True)
        return pa.record_batch([pa.array(c, pa.string()) for c in columns], names=self.names)

    def _next_line(self) -> Line | None:
        return self._returned.popleft() if self._returned else next(self.body, None)

    def _quoted(self, number: int, first: str) -> Record[Cells] | None:
        """Reads the row that starts with the line `first`, or returns None if it is blank."""
        taken: list[Line] = []
        size = len(first)

        def lines() -> Iterator[str]:
            nonlocal size
            yield self._as_written(first)
            while size <= MAX_ROW_SIZE and len(taken) < _MAX_LINES and (line := self._next_line()):
                taken.append(line)
                if isinstance(line[1], LongLine):
                    return
                size += len(line[1])
                yield self._as_written(line[1])

        try:
            cells = self._split(lines())
        except csv.Error as error:
            if self.header.delimiter == "\t" and "expected after" in str(error) and not taken:
                # Many TSV files use no quoting, so their quotes are plain text.
                return number, size, first.removesuffix("\n").split("\t")
            self._resume_after(number, taken)
            return number, 0, "a quote is not closed, or text follows a closing quote"
        if size > MAX_ROW_SIZE:
            return number, 0, TOO_LARGE
        if self._keeps_cr and "\r" in "".join(cells):
            self.dialect_matters = True
        # In a table of one column, "" is how an empty cell is told from a blank line.
        is_row = any(cell.strip(BLANK) for cell in cells) or len(self.names) == 1
        return (number, size, cells) if is_row else None

    def _as_written(self, line: str) -> str:
        return line.written if self._keeps_cr and isinstance(line, CrLine) else line

    def _resume_after(self, number: int, taken: list[Line]) -> None:
        """Gives back the lines after a broken row's first, if they are plainly rows themselves."""
        following = [line for _, line in taken[:_SAMPLE_LINES] if line != "\n"]
        if not all(map(self._is_row, following[:-1] or following)):  # The last may open a quote.
            raise BatchspecError(
                f"line {number}: a quote is not closed properly within the limit of "
                f"{MAX_ROW_SIZE // 2**20} MiB a row, so it is unclear where the next row starts. "
                'A quote inside a quoted cell is written ""'
            )
        self._returned.extendleft(reversed(taken))

    def _is_row(self, line: str | LongLine) -> bool:
        if isinstance(line, LongLine) or len(self.names) == 1:  # Any text would pass for a row.
            return False
        return len(self._split([line], strict=False)) in self.widths

    def _split(self, lines: Iterable[str], strict: bool = True) -> list[str]:
        delimiter = self.header.delimiter
        reader = csv.reader(
            lines, delimiter=delimiter, skipinitialspace=self._padded, strict=strict
        )
        return next(reader)


def find_header(
    lines: Sequence[str], first_number: int, options: InputOptions, needed: Sequence[str]
) -> Header | None:
    """Finds the header and the delimiter in a file's first lines, or None if all are blank.

    `needed` are the prompt's columns. A row that names them is the likeliest header.
    """
    first = next((i for i, line in enumerate(lines) if line.strip(BLANK)), 0)
    delimiter = options.delimiter
    if lines and (declared := _SEP_LINE.fullmatch(lines[first])):
        delimiter, lines = delimiter or declared[1], [*["\n"] * (first + 1), *lines[first + 1 :]]
    readings = [rows for d in delimiter or _DELIMITERS if (rows := _rows(lines, d))]
    if not readings:
        return None

    wanted = set(map(normalize_name, needed))
    fixed = options.skip_lines is not None
    guesses = [(rows, rows[0] if fixed else _likeliest(rows, wanted)) for rows in readings]

    def evidence(guess: tuple[list[Header], Header]) -> tuple[int, bool, int]:
        rows, header = guess
        alike = sum(len(row.cells) == len(header.cells) for row in rows)
        return _matches(header, wanted), len(header.cells) > 1, alike

    rows, header = max(guesses, key=evidence)
    others = [_other_header(header, rows, wanted)]
    if len(header.cells) == 1 and not delimiter:
        others += [_other_header(header, other, wanted) for other in readings]
        header = Header(_NO_DELIMITER, header.cells, header.start, header.stop)
    elif tied := [
        other.delimiter
        for guess in guesses
        if (other := guess[1]) is not header and evidence(guess) == evidence((rows, header))
    ]:
        raise BatchspecError(
            f"its delimiter could be {header.delimiter!r} or {tied[0]!r}; set input.delimiter"
        )
    if not fixed and (second := next(filter(None, others), None)):
        upper, lower = sorted(first_number + row.start for row in (header, second))
        raise BatchspecError(
            f"its header could be line {upper} or line {lower}; set input.skip_lines to the number "
            f"of lines above it ({upper - 1} or {lower - 1})"
        )
    return header


def _rows(lines: Sequence[str], delimiter: str) -> list[Header]:
    """Returns each row that is not blank as a candidate header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, start = [], 0
    for cells in reader:
        if (row := Header(delimiter, cells, start, reader.line_num)).width:
            rows.append(row)
        start = reader.line_num
    return rows


def _matches(row: Header, wanted: set[str]) -> int:
    return len(wanted.intersection(map(normalize_name, row.names)))


def _likeliest(rows: list[Header], wanted: set[str]) -> Header:
    best = max(rows, key=lambda row: _matches(row, wanted))
    if _matches(best, wanted):
        return best
    # Without names to go by, a title is a lone cell above rows that have several.
    ((usual, _),) = Counter(len(row.cells) for row in rows).most_common(1)
    return next((row for row in rows if row.width > 1), rows[0]) if usual > 1 else rows[0]


def _other_header(header: Header, rows: list[Header], wanted: set[str]) -> Header | None:
    """Finds another row that may be the header, since the wrong one would drop or invent rows."""
    above = [row for row in rows if row.start < header.start]
    # A title can look like a row only where the table is as narrow, or a blank line parts them.
    set_apart = above and (header.width == 1 or above[-1].stop < header.start)
    if not (set_apart and len(above) <= _TITLE_LINES):
        for row in above:
            if row.width >= header.width:
                return row
    if matched := _matches(header, wanted):
        for row in rows[len(above) + 1 :][:_TITLE_LINES]:
            if row.width > header.width and _matches(row, wanted) == matched:
                return row
    return None
