"""The columns of the input: unified over its files, found by name, and read as Python values."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.core.errors import BatchspecError, RowError


def unify(files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The schema that holds every file's. Each column is nullable, since some rows may lack it."""
    known = pa.schema([])
    for source, schema in files:
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise BatchspecError(f"{source} has two columns named {repeated[0]!r}")
        own = pa.schema(zip(_spelled(schema.names, known), map(decoded, schema.types), strict=True))
        try:
            known = pa.unify_schemas([known, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise BatchspecError(f"{source} disagrees with the files before it: {error}") from None
    return _as_stored(known)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema == schema:
        return batch
    own = dict(zip(_spelled(batch.schema.names, schema), batch.columns, strict=True))
    columns = [
        own[f.name].cast(f.type) if f.name in own else pa.nulls(len(batch), f.type) for f in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def decoded(kind: pa.DataType, dictionaries: bool = True) -> pa.DataType:
    """The type without views and, if asked, dictionaries, at any depth.

    Arrow can neither filter views nor write nested ones. Rows from many dictionaries meet in one
    part, where their indices could overflow.
    """

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(decoded(field.type, dictionaries))

    if pa.types.is_dictionary(kind):
        values = decoded(kind.value_type, dictionaries)
        return values if dictionaries else pa.dictionary(kind.index_type, values)
    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def decode(column: pa.Array) -> pa.Array:
    """In two steps, since a dictionary of views cannot be looked up."""
    return column.cast(decoded(column.type, dictionaries=False)).cast(decoded(column.type))


def folded(name: str) -> str:
    """Names that fold alike mean one column, unless a file has both."""
    return name.strip().casefold()


def find_column(name: str, columns: Sequence[str], user: str, hint: str = "") -> str:
    """The column called `name`, in any letter case if that leaves no doubt."""
    similar = [c for c in columns if folded(c) == folded(name)]
    if name in columns or len(similar) == 1:
        return name if name in columns else similar[0]
    if similar:
        raise BatchspecError(f"{user} names {name!r}, which could be any of the columns {similar}")
    if {"custom_id", "body"} <= set(columns):
        hint = ". For an OpenAI batch file, set input.format=openai"
    raise BatchspecError(
        f"{user} names {name!r}, but the input's columns are {list(columns)}{hint}"
    )


def column_values(column: pa.Array) -> list[object]:
    """A cell that Python cannot hold gives a RowError."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:  # invalid UTF-8, or a date that Python lacks
        if len(column) == 1:
            return [RowError(f"bad_row: {error}")]
        return [value for i in range(len(column)) for value in column_values(column.slice(i, 1))]


def _spelled(names: list[str], known: pa.Schema) -> list[str]:
    exact, counts = set(known.names), Counter(map(folded, names))
    spellings = {folded(name): name for name in reversed(known.names)}
    return [
        name if name in exact or counts[folded(name)] > 1 else spellings.get(folded(name), name)
        for name in names
    ]


def _as_stored(schema: pa.Schema) -> pa.Schema:
    """As later tasks will read it from the manifest. The parts must be able to hold it too."""
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
        return pa.ipc.read_schema(schema.serialize())
    except (pa.ArrowException, OSError) as error:
        raise BatchspecError(f"the input's columns cannot be written to Parquet: {error}") from None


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
