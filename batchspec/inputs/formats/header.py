"""Finds the header line and the delimiter of a CSV or TSV file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from batchspec.core.errors import BatchspecError
from batchspec.inputs.columns import folded
from batchspec.inputs.formats.text_file import BLANK
from batchspec.inputs.options import InputOptions

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # a noncharacter: with one column, a comma is part of the cell
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_TITLE_LINES = 3


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: list[str]
    start: int  # it takes up lines[start:stop]
    stop: int

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip(BLANK) for cell in self.cells]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(
    lines: Sequence[str], first_number: int, options: InputOptions, needed: Sequence[str]
) -> Header | None:
    """None if every line is blank. `needed` are the prompt's columns: the best evidence."""
    first = next((i for i, line in enumerate(lines) if line.strip(BLANK)), 0)
    delimiter = options.delimiter
    if lines and (declared := _SEP_LINE.fullmatch(lines[first])):
        delimiter, lines = delimiter or declared[1], [*["\n"] * (first + 1), *lines[first + 1 :]]
    readings = [rows for d in delimiter or _DELIMITERS if (rows := _rows(lines, d))]
    if not readings:
        return None

    wanted = set(map(folded, needed))
    fixed = options.skip_lines is not None
    guesses = [(rows, rows[0] if fixed else _likeliest(rows, wanted)) for rows in readings]

    def evidence(guess: tuple[list[Header], Header]) -> tuple[int, bool, int]:
        rows, header = guess
        alike = sum(len(row.cells) == len(header.cells) for row in rows)
        return _matches(header, wanted), len(header.cells) > 1, alike

    rows, header = max(guesses, key=evidence)
    rivals = [_rival(header, rows, wanted)]
    if len(header.cells) == 1 and not delimiter:
        rivals += [_rival(header, other, wanted) for other in readings]
        header = Header(_NO_DELIMITER, header.cells, header.start, header.stop)
    elif tied := [
        other.delimiter
        for guess in guesses
        if (other := guess[1]) is not header and evidence(guess) == evidence((rows, header))
    ]:
        raise BatchspecError(
            f"its delimiter could be {header.delimiter!r} or {tied[0]!r}; set input.delimiter"
        )
    if not fixed and (rival := next(filter(None, rivals), None)):
        upper, lower = sorted(first_number + row.start for row in (header, rival))
        raise BatchspecError(
            f"its header could be line {upper} or line {lower}; set input.skip_lines to the number "
            f"of lines above it ({upper - 1} or {lower - 1})"
        )
    return header


def _rows(lines: Sequence[str], delimiter: str) -> list[Header]:
    """Each row that is not blank, as a possible header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, start = [], 0
    for cells in reader:
        if (row := Header(delimiter, cells, start, reader.line_num)).width:
            rows.append(row)
        start = reader.line_num
    return rows


def _matches(row: Header, wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, row.names)))


def _likeliest(rows: list[Header], wanted: set[str]) -> Header:
    best = max(rows, key=lambda row: _matches(row, wanted))
    if _matches(best, wanted):
        return best
    # Without names to go by, a title is a lone cell above rows that have several.
    ((usual, _),) = Counter(len(row.cells) for row in rows).most_common(1)
    return next((row for row in rows if row.width > 1), rows[0]) if usual > 1 else rows[0]


def _rival(header: Header, rows: list[Header], wanted: set[str]) -> Header | None:
    """Another row that may be the header. Taking the wrong one would drop or invent rows."""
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
