"""Stores JSON values in the Arrow type that their JSON schema implies."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64()}
_SCALARS |= {"boolean": pa.bool_(), "null": pa.null()}
_CONSTANTS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_PYTHON_TYPES = {pa.string(): (str,), pa.float64(): (int, float), pa.bool_(): (bool,)}
_MOST_DEPTH = 24  # Parquet's readers limit how deep a schema may be.


def arrow_type(schema: dict[str, Any]) -> pa.DataType:
    """A part of the schema that has no single Arrow type, or that holds itself, stays JSON."""
    return _storable(_type(schema, schema, ("#",), 0))


def json_array(values: Iterable[object], dtype: pa.DataType) -> pa.Array:
    """A value that does not fit the type becomes null. Keys that a struct lacks are left out."""

    def fitted(value: object) -> object:
        try:
            return _fitted(value, dtype)
        except (ValueError, OverflowError, RecursionError):
            return None

    # pyarrow builds no nested extension type from Python's values, but it casts to one.
    return pa.array(map(fitted, values), storage_type(dtype)).cast(dtype)


def _type(schema: Any, root: Any, followed: tuple[str, ...], depth: int) -> pa.DataType:
    """`followed` holds the references that led here."""
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        return pa.json_()

    def inner(part: Any) -> pa.DataType:
        return _type(part, root, followed, depth + 1)

    keys = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "properties", "items"}
    if keys - {"properties", "items"}:
        if len(keys) > 1 or len(schema.get("allOf", ())) > 1:  # Each may add keys to an object.
            return pa.json_()
        if (reference := schema.get("$ref")) is None:
            return _common([inner(option) for option in schema[keys.pop()]])
        target = None if reference in followed else _resolved(reference, root)
        return _type(target, root, (*followed, reference), depth)
    if constants := [schema["const"]] if "const" in schema else schema.get("enum"):
        return _common([inner({"type": _CONSTANTS.get(type(value))}) for value in constants])
    kind = schema.get("type", "object" if "properties" in schema else None)
    if isinstance(kind, list):
        return _common([inner(schema | {"type": each}) for each in kind])
    if kind == "object" and schema.get("properties"):
        return pa.struct({key: _storable(inner(s)) for key, s in schema["properties"].items()})
    if kind == "array":
        items = None if "prefixItems" in schema else schema.get("items")
        return pa.list_(_storable(inner(items)))
    return _SCALARS.get(str(kind), pa.json_())


def _resolved(reference: str, root: Any) -> Any:
    if not reference.startswith("#/"):
        return None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root


def _common(options: Sequence[pa.DataType]) -> pa.DataType:
    kinds = [kind for kind in options if kind != pa.null()] or [pa.null()]
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    return pa.float64() if all(kind in (pa.int64(), pa.float64()) for kind in kinds) else pa.json_()


def _storable(dtype: pa.DataType) -> pa.DataType:
    return pa.json_() if dtype == pa.null() else dtype  # Some readers lack the null type.


def storage_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(dtype):
        return pa.struct({field.name: storage_type(field.type) for field in dtype})
    if pa.types.is_list(dtype):
        return pa.list_(storage_type(dtype.value_type))
    return pa.string() if isinstance(dtype, pa.JsonType) else dtype


def _fitted(value: Any, dtype: pa.DataType) -> object:
    if value is None:
        return None
    if isinstance(dtype, pa.JsonType):
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str).encode()
    if pa.types.is_struct(dtype) and isinstance(value, dict):
        return {field.name: _fitted(value.get(field.name), field.type) for field in dtype}
    if pa.types.is_list(dtype) and isinstance(value, list):
        return [_fitted(item, dtype.value_type) for item in value]
    if dtype == pa.int64() and type(value) in (int, float):
        if value == int(value) and -(2**63) <= value < 2**63:
            return int(value)
    elif type(value) in _PYTHON_TYPES.get(dtype, ()):
        if isinstance(value, str):
            return value.encode()  # This raises for half of a surrogate pair, as Arrow would.
        return value if isinstance(value, bool) else float(value)
    raise ValueError(f"{value!r:.40} is no {dtype}")
