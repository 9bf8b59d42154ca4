"""Spells rows of any Arrow types as JSON.

Each column is converted from Arrow straight to text, since Python's values would round a
nanosecond, widen a float32, and fail on a date beyond the year 9999.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_encode = json.JSONEncoder(ensure_ascii=False).encode
_NOT_FINITE = {"nan", "inf", "-inf"}  # JSON has no such numbers, so they become null.
_LISTS = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
_LIST_VIEWS = pa.ListViewArray | pa.LargeListViewArray


def json_lines(batch: pa.RecordBatch) -> Iterator[bytes]:
    for line in _objects(batch.schema.names, batch.columns, len(batch)):
        # JSON allows these within a string, but some readers end a line at them.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        yield f"{line}\n".encode()


def _objects(names: Sequence[str], columns: Sequence[pa.Array], rows: int) -> Iterator[str]:
    keys = [f"{_encode(name)}:" for name in names]
    for _, *values in zip(range(rows), *map(_texts, columns), strict=True):
        yield f"{{{','.join(map(str.__add__, keys, values))}}}"


def _texts(column: pa.Array) -> list[str]:
    """The JSON text of each value."""
    if not column.null_count:
        return list(_present(column))
    # `drop_null` fails on a nested extension type if every value is null.
    present = iter(_present(column.filter(column.is_valid())))
    return ["null" if is_null else next(present) for is_null in column.is_null().to_pylist()]


def _present(column: pa.Array) -> Iterable[str]:
    """The JSON text of each value of a column that has no nulls."""
    kind, types = column.type, pa.types
    if not len(column):
        return ()
    if isinstance(kind, pa.JsonType):
        return map(_embedded, _strings(column.storage))
    if isinstance(kind, pa.UuidType):
        return (f'"{value}"' for value in column.to_pylist())
    if isinstance(column, pa.ExtensionArray):
        return _texts(column.storage)
    if types.is_dictionary(kind):
        return _texts(column.dictionary_decode())
    if types.is_struct(kind):
        return _objects(kind.names, column.flatten(), len(column))
    if types.is_map(kind):
        return _maps(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if isinstance(column, _LISTS | _LIST_VIEWS):
        return _joined("[]", column, _texts(_items(column)))
    if types.is_string(kind) or types.is_large_string(kind):
        return map(_encode, _strings(column))
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return (f'"{base64.b64encode(value).decode()}"' for value in column.to_pylist())
    texts = column.cast(pa.string()).to_pylist()
    if types.is_floating(kind):
        return map(_float, texts)
    if types.is_duration(kind):
        return (f'"{text}{kind.unit}"' for text in texts)
    if types.is_timestamp(kind):
        return (_encode(text.replace(" ", "T", 1)) for text in texts)
    return map(_encode, texts) if types.is_temporal(kind) else list(texts)


def _strings(column: pa.Array) -> Iterator[str]:
    """A failed row keeps its input, which need not be valid UTF-8."""
    values = column.cast(pa.large_binary()).to_pylist()
    return (value.decode(errors="backslashreplace") for value in values)


def _float(text: str) -> str:
    if text in _NOT_FINITE:
        return "null"
    return text if "." in text or "e" in text else f"{text}.0"


def _embedded(text: str) -> str:
    """A JSON value stays as it was written, on one line. Text that is not JSON becomes a string."""

    def refuse(constant: str) -> Any:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse, parse_int=str)
    except (ValueError, RecursionError):
        return _encode(text)
    return text.replace("\n", " ").replace("\r", " ")


def _maps(entries: pa.ListArray) -> Iterator[str]:
    keys, values = map(_texts, _items(entries).flatten())
    names = (key if key.startswith('"') else _encode(key) for key in keys)
    return _joined("{}", entries, map("{}:{}".format, names, values))


def _items(lists: pa.Array) -> pa.Array:
    """`flatten` fails on an extension type if there is no item."""
    return lists.flatten() if pc.sum(pc.list_value_length(lists)).as_py() else lists.values[:0]


def _joined(brackets: str, lists: pa.Array, items: Iterable[str]) -> Iterator[str]:
    rest = iter(items)
    for length in pc.list_value_length(lists).to_pylist():
        yield f"{brackets[0]}{','.join(islice(rest, length))}{brackets[1]}"
