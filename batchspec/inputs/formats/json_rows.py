"""JSON objects, one a line or in a top-level array. Their keys are the columns."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from batchspec.core.digests import whole_digest
from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.formats.batching import Record, parse_all, parse_wanted
from batchspec.inputs.formats.json_document import TOO_DEEP, JsonDocument
from batchspec.inputs.formats.json_types import ColumnType
from batchspec.inputs.formats.protocol import MAX_COLUMNS, MAX_DEPTH, Chunk, Scan, Tally, Wanted
from batchspec.inputs.formats.text_file import BLANK, LongLine, TextFile, line_records
from batchspec.inputs.json_column import JsonColumn
from batchspec.inputs.options import InputOptions

log = logging.getLogger(__name__)

Row = dict[str, Any]
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class JsonRows:
    seeks = False

    def __init__(self, options: InputOptions, lines_only: bool) -> None:
        self._options, self._lines_only = options, lines_only

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return whole_digest(file)

    def scan(self, file: BinaryIO) -> Scan[dict[str, ColumnType]]:
        text, tally = TextFile(file, self._options), Tally()
        columns: dict[str, ColumnType] = defaultdict(ColumnType)
        for row in parse_all(self._records(text), partial(parse_object, text), tally):
            for key, value in row.items():
                columns[key].add(value)
            _check_width(columns)
        text.confirm_encoding(tally.rows)
        return Scan(tally, list(columns), columns)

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

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        parse, build = partial(parse_object, text), partial(_batch, schema)
        return parse_wanted(self._records(text), wanted, parse, build)

    def _records(self, text: TextFile) -> Iterator[Record[str | LongLine]]:
        head = text.text.read(2**16)
        first, second, *_ = [line for line in head.split("\n") if line.strip(BLANK)] + ["", ""]
        first = first.strip(BLANK)
        if self._lines_only:  # under that name, only what cannot be a malformed first line
            is_array = first == "[" or (first.startswith("[{") and not second)
            is_document = is_array and self._options.format is None
        else:  # an object that is spread over lines goes on with a key, not with the next row
            spread = not first.endswith("}") and second.lstrip().startswith('"')
            is_document = first.startswith("[") or (first.startswith("{") and spread)
        if is_document:
            return JsonDocument(text, head).records()
        return line_records(text.lines(head))


def parse_object(file: TextFile, raw: str | LongLine) -> Row:
    text = file.checked(raw)
    try:
        row = _decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise RowError(f"invalid JSON: {problem} at character {error.pos + 1}") from None
    except ValueError:  # Python's own limit on the digits of an integer
        raise RowError("it has a number with thousands of digits") from None
    if not isinstance(row, dict):
        raise RowError(f"expected a JSON object, not {_KINDS.get(type(row), 'a number')}")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(row):
        raise RowError(TOO_DEEP)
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
