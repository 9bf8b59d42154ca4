"""A column of JSON values that no Arrow type holds exactly.

One type for all rows would let one row change another's prompt: 1 would become 1.0 beside a float,
an object would gain its neighbours' keys, and a list beside text would become text. So such values
travel as JSON, read back in Python as they were written, and take one type only in the output.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa


class JsonColumn(pa.ExtensionType):  # type: ignore[misc]
    def __init__(self, output: pa.DataType) -> None:
        self.output = output  # string if the values have no type in common
        super().__init__(pa.string(), "batchspec.json")

    def array(self, values: Iterable[object]) -> pa.Array:
        texts = [None if value is None else _encode(value) for value in values]
        return pa.ExtensionArray.from_storage(self, pa.array(texts, pa.string()))

    def __arrow_ext_serialize__(self) -> bytes:
        return bytes(pa.schema({"output": self.output}).serialize())

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, serialized: bytes) -> "JsonColumn":
        return cls(pa.ipc.read_schema(pa.py_buffer(serialized)).types[0])

    def __arrow_ext_scalar_class__(self) -> type:
        return _JsonValue


class _JsonValue(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


pa.register_extension_type(JsonColumn(pa.string()))  # so that a manifest's schema reads back
_encode = json.JSONEncoder(ensure_ascii=False).encode


def stored_type(kind: pa.DataType) -> pa.DataType:
    return kind.output if isinstance(kind, JsonColumn) else kind


def stored(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """An input column as the output holds it."""
    if not isinstance(kind := column.type, JsonColumn):
        return column
    values = column.to_pylist()
    if kind.output == pa.string():
        values = [v if v is None or isinstance(v, str) else _encode(v) for v in values]
    return pa.array(values, kind.output)


def unstored(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """A guess at the input column of type `kind` that the output holds as `column`.

    It undoes what one type for all rows does to most values, and spoils those that really were so.
    """
    if not isinstance(kind, JsonColumn):
        return column
    values = column.to_pylist()
    return kind.array(map(_parsed if kind.output == pa.string() else _lean, values))


def _parsed(text: str | None) -> object:
    try:
        return json.loads(text or "")
    except (ValueError, RecursionError):
        return text


def _lean(value: object) -> object:
    if isinstance(value, dict):
        return {key: _lean(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_lean(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
