"""Reads a column's cells as the Python values that the same data would give as JSON."""

from typing import Any

import pyarrow as pa

from batchspec.core.errors import RowError


def column_values(column: pa.Array) -> list[object]:
    """Converts a column to Python values, with a RowError for each cell that has none."""
    try:
        return list(column.to_pylist())
    # Invalid UTF-8, a huge date, and invalid or very deep JSON raise these.
    except (ValueError, OverflowError, RecursionError) as error:
        if len(column) == 1:
            return [RowError(f"bad_row: {error}")]
        return [value for i in range(len(column)) for value in column_values(column.slice(i, 1))]


def cell_values(column: pa.Array, *, null_fields: bool) -> list[object]:
    """Like `column_values`, but maps and structs become dicts as `_as_written` describes."""
    return [
        value if isinstance(value, RowError) else _as_written(value, column.type, null_fields)
        for value in column_values(column)
    ]


def _as_written(value: Any, dtype: pa.DataType, null_fields: bool) -> Any:
    """Restores a value to the form in which it was written.

    Arrow gives a map as pairs. It also fills a struct with nulls for the keys that only other rows
    have, and these are dropped unless `null_fields` is true.
    """
    if value is None:
        return None
    if pa.types.is_map(dtype):
        return {k: _as_written(v, dtype.item_type, null_fields) for k, v in value}
    if pa.types.is_struct(dtype):
        return {
            field.name: _as_written(value[field.name], field.type, null_fields)
            for field in dtype
            if null_fields or value[field.name] is not None
        }
    inner = getattr(dtype, "value_type", None)
    # Lists of numbers are left as they are, since token ids would be slow to walk.
    if isinstance(value, list) and inner is not None and not pa.types.is_primitive(inner):
        return [_as_written(item, inner, null_fields) for item in value]
    return value
