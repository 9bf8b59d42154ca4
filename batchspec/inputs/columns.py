"""The columns of the input: unified over its files, found by name, and typed for the output."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.core.errors import BatchspecError


def unify_schemas(files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """Merges the files' schemas. Each column is nullable, since some rows may lack it."""
    known = pa.schema([])
    for source, schema in files:
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise BatchspecError(f"{source} has two columns named {repeated[0]!r}")
        own = pa.schema(
            zip(_respell(schema.names, known), map(decoded_type, schema.types), strict=True)
        )
        try:
            known = pa.unify_schemas([known, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise BatchspecError(f"{source} disagrees with the files before it: {error}") from None
    return _round_trip(known)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Casts a batch to the unified schema, with nulls for the columns that it lacks."""
    if batch.schema == schema:
        return batch
    own = dict(zip(_respell(batch.schema.names, schema), batch.columns, strict=True))
    columns = [
        _cast(own[f.name], f.type) if f.name in own else pa.nulls(len(batch), f.type)
        for f in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def conform_rows(batch: pa.RecordBatch, schema: pa.Schema) -> tuple[pa.RecordBatch, dict[int, str]]:
    """Like `conform`, but a row that the cast would change becomes nulls, and gets an error."""
    with suppress(pa.ArrowInvalid):
        return conform(batch, schema), {}
    rows, faults = [], {}
    for offset in range(len(batch)):
        try:
            rows.append(conform(pa.concat_batches([batch.slice(offset, 1)]), schema))
        except pa.ArrowInvalid as error:
            rows.append(pa.record_batch([pa.nulls(1, f.type) for f in schema], schema=schema))
            faults[offset] = f"bad_row: a value does not fit the type that the files share: {error}"
    return pa.concat_batches(rows), faults


def decoded_type(kind: pa.DataType, dictionaries: bool = True) -> pa.DataType:
    """Replaces view types and, if asked, dictionaries by plain types, at any depth.

    Arrow can neither filter views nor write nested ones. Rows from many dictionaries meet in one
    part, where their indices could overflow.
    """

    def decoded(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(leaf):
            values = decoded_type(leaf.value_type, dictionaries)
            return values if dictionaries else pa.dictionary(leaf.index_type, values)
        if pa.types.is_string_view(leaf):
            return pa.string()
        return pa.binary() if pa.types.is_binary_view(leaf) else leaf

    return _map_leaves(kind, decoded)


def _map_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Applies `change` to each type within `kind` that is not a struct, a map or a list."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_map_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def _cast(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Casts by way of the storage type, since Arrow has no cast between two JSON types."""

    def storage(leaf: pa.DataType) -> pa.DataType:
        return leaf.storage_type if isinstance(leaf, JsonColumn | pa.JsonType) else leaf

    if column.type == kind:
        return column
    return column.cast(_map_leaves(column.type, storage)).cast(kind)


def decode(column: pa.Array) -> pa.Array:
    """Casts to the decoded type in two steps, since Arrow cannot look up a dictionary of views."""
    without_views = column.cast(decoded_type(column.type, dictionaries=False))
    return without_views.cast(decoded_type(column.type))


def normalize_name(name: str) -> str:
    """Names that normalize alike refer to the same column, unless one file has both."""
    return name.strip().casefold()


def find_column(name: str, columns: Sequence[str], user: str, hint: str = "") -> str:
    """Finds the column `name`, in another letter case if only one matches.

    `user` is the setting that names the column, for the error message.
    """
    similar = [c for c in columns if normalize_name(c) == normalize_name(name)]
    if name in columns or len(similar) == 1:
        return name if name in columns else similar[0]
    if similar:
        raise BatchspecError(f"{user} names {name!r}, which could be any of the columns {similar}")
    if {"custom_id", "body"} <= set(columns):
        hint = ". For an OpenAI batch file, set input.format=openai"
    raise BatchspecError(
        f"{user} names {name!r}, but the input's columns are {list(columns)}{hint}"
    )


def _respell(names: list[str], known: pa.Schema) -> list[str]:
    """Respells each name as `known` has it, where they differ only in case or padding."""
    exact, counts = set(known.names), Counter(map(normalize_name, names))
    spellings = {normalize_name(name): name for name in reversed(known.names)}
    return [
        name
        if name in exact or counts[normalize_name(name)] > 1
        else spellings.get(normalize_name(name), name)
        for name in names
    ]


def _round_trip(schema: pa.Schema) -> pa.Schema:
    """Checks that Parquet can hold the schema, and returns it as the manifest reads it back."""
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
        return pa.ipc.read_schema(schema.serialize())
    except (pa.ArrowException, OSError) as error:
        raise BatchspecError(f"the input's columns cannot be written to Parquet: {error}") from None


class JsonColumn(pa.ExtensionType):  # type: ignore[misc]
    """The type of a column of JSON values that no Arrow type holds exactly.

    One type for all rows would let one row change another's prompt: 1 would become 1.0 beside a
    float, and an object would gain its neighbours' keys. So such values travel as JSON text, read
    back in Python as they were written, and take the common type only in the output.
    Values that were stored as Arrow JSON, at any depth of a column, have this type too.
    """

    def __init__(self, output: pa.DataType) -> None:
        self.output = output  # It is string if the values have no common type.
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


pa.register_extension_type(JsonColumn(pa.string()))  # A manifest's schema may name this type.
_encode = json.JSONEncoder(ensure_ascii=False).encode


def parsing_json(schema: pa.Schema) -> pa.Schema:
    """Makes Arrow JSON, which pyarrow gives as text, read as the values that it spells."""

    def parsing(leaf: pa.DataType) -> pa.DataType:
        return JsonColumn(leaf) if isinstance(leaf, pa.JsonType) else leaf

    return pa.schema(field.with_type(_map_leaves(field.type, parsing)) for field in schema)


def stored_type(kind: pa.DataType) -> pa.DataType:
    return _map_leaves(kind, lambda leaf: leaf.output if isinstance(leaf, JsonColumn) else leaf)


def _is_converted(kind: pa.DataType) -> bool:
    """Tells whether the output holds a column's JSON values in a type other than Arrow JSON."""
    return isinstance(kind, JsonColumn) and not isinstance(kind.output, pa.JsonType)


def stored(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Converts an input column to the type that it has in the output."""
    if not _is_converted(kind := column.type):
        return _cast(column, stored_type(kind))
    values = column.to_pylist()
    if kind.output == pa.string():
        values = [v if v is None or isinstance(v, str) else _encode(v) for v in values]
    return pa.array(values, kind.output)


def unstored(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Converts an output column back to the input type `kind`: a lossy inverse of `stored`.

    Whole floats become integers, null fields are dropped and JSON text is parsed. That restores
    most values, but a true 1.0 becomes 1.
    """
    if not _is_converted(kind):
        return column if kind == stored_type(kind) else _cast(column, kind)
    values = column.to_pylist()
    return kind.array(map(_parsed if kind.output == pa.string() else _narrow, values))


def widened(column: pa.Array, was: pa.DataType, kind: pa.DataType) -> pa.Array:
    """Converts an output column whose input type has changed from `was` to `kind`."""
    if column.type == (target := stored_type(kind)):
        return column
    if _is_converted(kind):
        return stored(kind.array(unstored(column, was).to_pylist()))
    try:
        return _cast(column, target)
    except pa.ArrowNotImplementedError:  # JSON that was all nulls or empty lists was typed as text.
        return pa.array(column.to_pylist(), target)


def _parsed(text: str | None) -> object:
    try:
        return json.loads(text or "")
    except (ValueError, RecursionError):
        return text


def _narrow(value: object) -> object:
    if isinstance(value, dict):
        return {key: _narrow(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_narrow(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
