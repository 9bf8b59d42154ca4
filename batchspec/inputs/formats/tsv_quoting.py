"""Tells whether a tab-separated file quotes its cells.

pandas and spreadsheets quote as in CSV. Scripts and databases mostly join cells with tabs, so a
quote there is plain text, and reading it as an opening quote would swallow the rows after it.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from batchspec.core.errors import BatchspecError
from batchspec.inputs.formats.text import BLANK, Line, LongLine

_MAX_LINES = 1000  # The search for a closing quote ends here, which bounds its time and memory.
# A writer that quotes puts every cell that holds a quote inside quotes, and doubles its own.
_INSIDE = r'[^"]*+(?:""[^"]*+)*+'
_CELL = rf'(?:"{_INSIDE}"|[^"\t\n]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n?")
_LEFT_OPEN = re.compile(rf'(?:{_CELL}\t)*+"{_INSIDE}')
_QUOTED_CELL = re.compile(rf'"{_INSIDE}"')


@dataclass
class QuotingSigns:
    """Each field is the number of the first line with that sign, or 0 if there is none."""

    quoted: int = 0  # The row makes sense only with quoting.
    likely_quoted: int = 0  # A name is quoted, or a cell looks as writers quote it.
    unquoted: int = 0  # No writer that quotes could have written the row.
    unclear: int = 0  # The lines make one row with quoting, and a row each without.


def is_unquoted(signs: QuotingSigns, declared: bool) -> bool:
    """`declared` tells whether the user set input.format=tsv, which settles a doubtful file."""
    for_quoting = signs.quoted or signs.likely_quoted
    if signs.unquoted and for_quoting:
        # One broken row does not put a file in doubt, unless other rows could be swallowed.
        doubt = signs.unclear or (not signs.quoted and signs.unquoted)
    else:
        doubt = not (signs.unquoted or for_quoting) and signs.unclear
    if doubt and not declared:
        raise BatchspecError(
            f"line {doubt}: its quotes may enclose cells, or be plain text. Set input.format=tsv "
            "if they are plain text, or input.format=csv if cells are quoted"
        )
    return bool(doubt or (signs.unquoted and not for_quoting))


def quoting_signs(header: str, body: Iterator[Line], widths: range) -> QuotingSigns:
    """`widths` are the numbers of cells that a row may have."""

    def fits(line: str) -> bool:
        return line.count("\t") + 1 in widths or not line.strip(BLANK)

    signs = QuotingSigns()
    if '"' in header and _WELL_QUOTED.fullmatch(header):
        signs.likely_quoted = 1
    elif '"' in header and not _LEFT_OPEN.fullmatch(header):
        signs.unquoted = 1
    lines = ((n, "\n" if isinstance(line, LongLine) else line) for n, line in body)
    ahead: deque[tuple[int, str]] = deque()
    while first := ahead.popleft() if ahead else next(lines, None):
        number, line = first
        if '"' not in line:
            continue
        row = _quoted_row(line, ahead, lines)
        text = "".join(row)
        if not (_WELL_QUOTED.fullmatch(text) and fits(_QUOTED_CELL.sub("x", text))):
            signs.unquoted = signs.unquoted or number * fits(line)
            # A cell may be too long to follow, and then its first line proves nothing.
            if len(row) > _MAX_LINES and not all(map(fits, row)):
                return QuotingSigns(quoted=number)
            continue
        if not all(map(fits, row)):
            signs.quoted = signs.quoted or number
        elif len(row) > 1 and widths != range(1, 2):
            signs.unclear = signs.unclear or number
        # Any line fits a table of one column, so there a cell of several lines is the usual case.
        elif len(row) > 1 or any('""' in cell[1:-1] for cell in _QUOTED_CELL.findall(line)):
            signs.likely_quoted = signs.likely_quoted or number
        for _ in row[1:]:
            ahead.popleft()
    return signs


def _quoted_row(
    first: str, ahead: deque[tuple[int, str]], lines: Iterator[tuple[int, str]]
) -> list[str]:
    """Returns the lines that quoting joins into a row. Those after `first` stay in `ahead`."""
    row, is_open = [first], _LEFT_OPEN.fullmatch(first)
    while is_open and len(row) <= _MAX_LINES:
        if len(ahead) < len(row):
            if (following := next(lines, None)) is None:
                break
            ahead.append(following)
        row.append(ahead[len(row) - 1][1])
        is_open = _LEFT_OPEN.fullmatch('"' + row[-1])
    return row
