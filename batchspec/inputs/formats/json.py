"""JSON objects, one a line or in a top-level array. Their keys are the columns."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.columns import JsonColumn
from batchspec.inputs.formats.base import (
    MAX_COLUMNS,
    MAX_DEPTH,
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
from batchspec.inputs.formats.json_types import ColumnType
from batchspec.inputs.formats.text import BLANK, LongLine, TextFile, line_records
from batchspec.inputs.options import InputOptions

log = logging.getLogger(__name__)

Row = dict[str, Any]
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {
    list: 'an array (pandas writes objects with orient="records")',
    str: "a string",
    bool: "true or false",
    type(None): "null",
}

_TOO_DEEP = f"the row is nested more deeply than the limit of {MAX_DEPTH} levels"

_BLOCK = 2**16
_TOKEN = 16  # A token that the buffer cuts short fails within this many characters of its end.
_NOT_BLANK = re.compile(f"[^{BLANK}]")
# This lenient decoder only finds where a value ends, so that other faults spoil only their row.
_find_end = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode


class Json(FileFormat[dict[str, ColumnType]]):
    """`lines_only` is true for JSONL, whose name promises one object a line."""

    def __init__(self, options: InputOptions, lines_only: bool) -> None:
        self._options, self._lines_only = options, lines_only

    def scan(self, open_file: Opener) -> Scan[dict[str, ColumnType]]:
        columns: dict[str, ColumnType] = defaultdict(ColumnType)
        with open_file() as file:
            text, counts = TextFile(file, self._options), RowCounts()
            records, is_array = self._records(text)
            first = list(islice(records, 2))
            rows = parse_all(chain(first, records), partial(parse_object, text), counts)
            for row in rows:
                if len(first) == 1 and not is_array and self._options.format != "jsonl":
                    _refuse_whole_table(row, self._lines_only)
                for key, value in row.items():
                    columns[key].add(value)
                _check_width(columns)
        text.confirm_encoding(counts.rows)
        return Scan(counts, list(columns), columns)

    def schema(self, files: Iterable[tuple[str, dict[str, ColumnType]]]) -> pa.Schema:
        columns: dict[str, ColumnType] = defaultdict(ColumnType)
        for _, own in files:
            for key, column in own.items():
                columns[key].merge(column)
            _check_width(columns)
        types = {key: column.arrow_type() for key, column in columns.items()}
        for key in [key for key, kind in types.items() if kind is None]:
            log.warning(
                "no one Parquet type holds the values of %r, so the output has them as text: "
                "strings as they are, the others as JSON",
                key,
            )
            types[key] = JsonColumn(pa.string())
        return pa.schema(types)

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        parse, build = partial(parse_object, text), partial(_batch, schema)
        return parse_wanted(self._records(text)[0], wanted, parse, build)

    def _records(self, text: TextFile) -> tuple[Iterator[Record[str | LongLine]], bool]:
        """Returns the file's records, and whether they are the elements of an array."""
        head = text.text.read(2**16)
        first, second, *_ = [line for line in head.split("\n") if line.strip(BLANK)] + ["", ""]
        first = first.strip(BLANK)
        if self._lines_only:  # A JSONL file is a document only if it plainly holds an array.
            is_array = first == "[" or (first.startswith("[{") and not second)
            is_document = is_array and self._options.format is None
        else:  # The second line of an indented object starts with a key, not with the next row.
            spread = not first.endswith("}") and second.lstrip().startswith('"')
            is_document = first.startswith("[") or (first.startswith("{") and spread)
        if is_document:
            return _JsonDocument(text, head).records(), first.startswith("[")
        return line_records(text.lines(head)), False


def parse_object(file: TextFile, raw: str | LongLine) -> Row:
    text = file.checked(raw)
    try:
        row = _decode(text)
    except RecursionError:
        raise RowError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise RowError(f"invalid JSON: {problem} at character {error.pos + 1}") from None
    except ValueError:  # Python limits the digits of an integer.
        raise RowError("it has a number with thousands of digits") from None
    if not isinstance(row, dict):
        raise RowError(f"expected a JSON object, not {_KINDS.get(type(row), 'a number')}")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(row):
        raise RowError(_TOO_DEEP)
    if _SURROGATE.search(text):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise RowError("it has half of a surrogate pair, which is not text") from None
    return row


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {key[:80]!r} appears twice")
    return row


_decode = json.JSONDecoder(object_pairs_hook=_object, strict=False).decode


def _is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    return bool(level)


def _refuse_whole_table(only: Row, lines_only: bool) -> None:
    """Refuses a file's only object if it is laid out as pandas writes a table of many rows."""
    values = list(only.values())
    is_split = isinstance(only.get("data"), list) and bool({"columns", "index", "schema"} & {*only})
    inner = {tuple(value) if isinstance(value, dict) else () for value in values}
    is_grid = len(inner) == 1 and all(inner)
    indexes = [tuple(only), *inner] if is_grid else [tuple(only)]
    is_numbered = any(keys and all(map(str.isdecimal, keys)) for keys in indexes)
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    is_lists = len(lengths) == 1 and min(lengths) > 1 and any(type(v[0]) is str for v in values)
    # A name that promises one object a line outweighs the weaker signs.
    if is_split or is_numbered or (not lines_only and (is_grid or is_lists)):
        raise BatchspecError(
            "its one object looks like a whole table, not a row. Save it with pandas' "
            'to_json(orient="records"). If it is one row, put [ and ] around it'
        )


def _check_width(columns: dict[str, ColumnType]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise BatchspecError(f"the rows have more than {MAX_COLUMNS:,} different keys")


def _batch(schema: pa.Schema, rows: Sequence[Row | None]) -> pa.RecordBatch:
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values = [row.get(name) if row else None for row in rows]
        columns.append(
            kind.array(values) if isinstance(kind, JsonColumn) else pa.array(values, kind)
        )
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class _JsonDocument:
    """Finds the rows in a top-level array or a sequence of values, holding about one at a time.

    After a syntax error nothing says where the next row starts, so the file is refused.
    """

    def __init__(self, file: TextFile, read: str) -> None:
        self._text, self._buffer, self._at = file.text, read, 0
        self._line = file.skipped + 1

    def records(self) -> Iterator[Record[str]]:
        if self._next() != "[":
            while self._next():
                yield self._value()
            return
        self._advance(self._at + 1)
        while self._next() not in ("]", ""):
            yield self._value()
            if self._next() == ",":
                self._advance(self._at + 1)
            elif self._next() not in ("]", ""):
                raise self._refusal("a comma or ] is missing")
        if not self._next():
            raise self._refusal("the file ends before its array does")
        self._advance(self._at + 1)
        if self._next():
            raise self._refusal("more follows the array")

    def _next(self) -> str:
        """Moves to the next character that is not blank, and returns it."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _value(self) -> Record[str]:
        while True:
            try:
                end = _find_end(self._buffer, self._at)[1]
            except RecursionError:
                raise self._refusal(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut = error.pos + _TOKEN > len(self._buffer) or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._refusal(f"invalid JSON: {error.msg.removesuffix(' at')}") from None
                continue
            if end - self._at > MAX_ROW_SIZE:
                raise self._refusal(TOO_LARGE)
            if end + _TOKEN <= len(self._buffer) or not self._read_more():
                record = self._line, end - self._at, self._buffer[self._at : end]
                self._advance(end)
                return record

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_SIZE + _TOKEN:
            raise self._refusal(TOO_LARGE)
        # Doubling keeps the repeated attempts at a long row linear in its length.
        if more := self._text.read(max(_BLOCK, min(held, MAX_ROW_SIZE - held))):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refusal(self, problem: str) -> BatchspecError:
        return BatchspecError(
            f"line {self._line}: {problem}. If it has one object a line, set input.format=jsonl"
        )
