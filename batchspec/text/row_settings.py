"""Reads the sampling settings that a row sets for itself."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from decimal import Decimal
from typing import Any

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError, bad_settings
from batchspec.core.sampling import STRUCTURES, Sampling
from batchspec.inputs.cells import cell_values
from batchspec.inputs.columns import find_column

SETTINGS = tuple(field.name for field in fields(Sampling) if field.name != "n")
_WHOLE = ("top_k", "max_tokens", "min_tokens", "max_thinking_tokens", "seed", "stop_token_ids")
_TEXT = ("stop", "regex")
_REMEMBERED = 1024  # At most this many different sets of a row's values are cached.


def setting_columns(given: object) -> dict[str, str]:
    """Checks `sampling.columns`. Null entries are dropped, so null can undo a job file's entry."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise BatchspecError(
            f"sampling.columns must map settings to columns, like {{temperature: temp}}, "
            f"not {given!r}"
        )
    for setting, column in given.items():
        if setting == "n":
            raise BatchspecError("sampling.columns: n cannot vary by row; set sampling.n")
        if setting not in SETTINGS:
            raise BatchspecError(
                f"sampling.columns: {setting!r} is not one of the settings {', '.join(SETTINGS)}"
            )
        if not isinstance(column, str | None):
            raise BatchspecError(
                f"sampling.columns.{setting} must name a column, but it reads as {column!r}. "
                "Put it in quotes."
            )
    return {setting: column for setting, column in given.items() if column is not None}


class SamplingOverrides:
    """Applies a row's values to the job's sampling. Rows with equal values share one result."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._known: dict[str, Sampling] = {}

    def of(self, values: Mapping[str, object]) -> Sampling | None:
        """The row's sampling, or None if it sets nothing. A bad value raises RowError."""
        if not (own := {name: value for name, value in values.items() if value is not None}):
            return None
        # Unlike ==, repr tells true from 1, and one order of a schema's properties from another.
        key = repr(own)
        if key not in self._known:
            if len(self._known) == _REMEMBERED:
                self._known.clear()
            try:
                self._known[key] = self._with(own)
            except BatchspecError as error:
                raise bad_settings(error) from None
        return self._known[key]

    def _with(self, own: dict[str, Any]) -> Sampling:
        own |= {name: _whole(own[name]) for name in _WHOLE if name in own}
        # `Sampling` would take a string for the path of a file.
        if isinstance(schema := own.get("json_schema"), str):
            own["json_schema"] = schema = _from_json("json_schema", schema)
        if not isinstance(schema, Mapping | None):
            raise BatchspecError(f"json_schema must be a JSON object, not {schema!r}")
        if own.keys() & STRUCTURES:
            # A row's structured output replaces the job's, whichever setting holds either.
            own = dict.fromkeys(STRUCTURES) | own
        return replace(self._sampling, **own)


class ColumnSettings:
    """Reads each row's sampling from the columns that `sampling.columns` names."""

    def __init__(self, sampling: Sampling, columns: Mapping[str, str], schema: pa.Schema) -> None:
        self._overrides = SamplingOverrides(sampling)
        self._columns = {
            setting: find_column(column, schema.names, f"sampling.columns.{setting}")
            for setting, column in columns.items()
        }

    def of(self, batch: pa.RecordBatch) -> list[Sampling | RowError | None]:
        columns = [
            cell_values(batch[column], null_fields=False) for column in self._columns.values()
        ]
        results: list[Sampling | RowError | None] = []
        for cells in zip(*columns, strict=True):
            try:
                values = map(_setting, self._columns, cells)
                results.append(self._overrides.of(dict(zip(self._columns, values, strict=True))))
            except BatchspecError as error:
                results.append(bad_settings(error))
            except RowError as error:
                results.append(error.with_traceback(None))
        return results


def _setting(name: str, cell: object) -> object:
    """Convert a cell to a setting's value. CSV cells are all text, and an empty one is null."""
    if isinstance(cell, RowError):
        raise cell
    if not isinstance(cell, str):
        return _floats(cell)
    if name in _TEXT:
        return cell or None
    if not cell.strip():
        return None
    if name == "json_schema":
        return cell
    for number in (int, float):
        with suppress(ValueError):
            return number(cell)
    if name in ("stop_token_ids", "logit_bias", "choices"):
        return _from_json(name, cell)
    return {"true": True, "false": False}.get(cell.strip().lower(), cell)


def _from_json(name: str, text: str) -> object:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # This refuses a lone surrogate.
    except (ValueError, RecursionError) as error:
        raise BatchspecError(f"{name} cannot be read as JSON ({error}): {text!r}") from None
    return value


def _floats(value: object) -> object:
    if isinstance(value, dict):
        return {key: _floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def _whole(value: object) -> object:
    """Turn whole floats into integers: pandas stores integers as floats if one is missing."""
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
