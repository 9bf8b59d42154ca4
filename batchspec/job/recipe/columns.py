"""From a recipe's return annotation to output columns, and from its values to their cells."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from enum import Enum
from numbers import Integral, Real
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.schema import is_unicode
from batchspec.output.derived.json_values import storage_type

_SUPPORTED = (
    "str, int, float, bool, bytes, date, Literal, Enum, a list, a dict, a dataclass, a "
    "TypedDict, a pydantic model or Any"
)


class _Mismatch(Exception):
    """A value does not fit its annotation. `path` leads to it from the returned object."""

    path = ""


@dataclasses.dataclass(frozen=True)
class _Column:
    dtype: pa.DataType
    cell: Callable[[Any], object]  # It gives what Arrow stores, or raises _Mismatch.


class ReturnType:
    """Every value is checked here, since Arrow would turn text into a list of its letters."""

    def __init__(self, function: Callable[..., object], reasoning: bool) -> None:
        """With `reasoning`, a message may hold its thinking."""
        self._message_keys = ["role", "content", *["reasoning_content"] * reasoning]
        self._enclosing: list[type] = []
        # The parameters' annotations are not read: they may name what only a type checker imports.
        returned = SimpleNamespace(
            __name__=getattr(function, "__name__", "the function"),
            __annotations__={"return": inspect.signature(function).return_annotation},
            __wrapped__=getattr(function, "func", function),  # A partial has no globals.
        )
        hint = _hints(returned)["return"]
        kinds = [kind for kind in _options(hint) if kind is not NoneType]
        if len(kinds) != 1 or not _is_record(kinds[0]):
            raise BatchspecError(
                f"{returned.__name__} needs a return annotation that names one dataclass, "
                "TypedDict or pydantic model, whose fields become the output's columns"
            )
        self._record = self._struct(kinds[0])
        self.fields: list[pa.Field] = list(self._record.dtype)
        self._storage = storage_type(self._record.dtype)

    def convert(self, value: object) -> tuple[Mapping[str, Any], int]:
        """Returns a copy of the value as cells, and their size in bytes."""
        try:
            cells: Any = self._record.cell(value)
        except _Mismatch as mismatch:
            where = mismatch.path.removeprefix(".") or "the returned value"
            raise RowError(f"bad_result: {where} {mismatch}") from None
        return cells, pa.array([cells], self._storage).nbytes

    def _column(self, hint: Any, where: str) -> _Column:
        hint = getattr(hint, "__supertype__", getattr(hint, "__value__", hint))  # NewType, alias
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if NoneType in (options := _options(hint)) and len(options) > 1:
            inner = self._column(Union[*(o for o in options if o is not NoneType)], where)
            return _Column(inner.dtype, lambda value: None if value is None else inner.cell(value))
        if set(options) == {int, float}:
            return _SCALARS[float]
        if hint in _SCALARS:
            return _SCALARS[hint]
        if hint is Any or origin in (dict, Mapping):
            return _Column(pa.json_(), _json)
        if origin is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
            return self._choice(arguments or list(hint), where)
        if _is_record(hint):
            return self._struct(hint)
        if origin in (list, Sequence) or (origin is tuple and arguments[1:] == (...,)):
            item = arguments[0] if arguments else Any
            if get_origin(item) in (dict, Mapping) and get_args(item) == (str, str):
                return _list(self._message())
            return _list(self._column(item, where))
        raise BatchspecError(f"{where} has the type {hint!r}, and a column takes {_SUPPORTED}")

    def _choice(self, choices: Sequence[object], where: str) -> _Column:
        values = [choice.value if isinstance(choice, Enum) else choice for choice in choices]
        inner = self._column(Union[*map(type, values)], where)

        def cell(given: Any) -> object:
            if (value := given.value if isinstance(given, Enum) else given) not in values:
                raise _Mismatch(f"is {given!r:.80}, which is none of {values}")
            return inner.cell(value)

        return _Column(inner.dtype, cell)

    def _struct(self, record: type) -> _Column:
        name, hints = record.__name__, _hints(record)
        if record in self._enclosing:
            raise BatchspecError(f"{name} holds itself, which a column cannot; use Any for it")
        if (names := _field_names(record)) is not None:
            hints = {key: hints[key] for key in names}
        if not hints:
            raise BatchspecError(f"{name} has no fields")
        self._enclosing.append(record)
        columns = {key: self._column(hint, f"{name}.{key}") for key, hint in hints.items()}
        self._enclosing.pop()
        # `__optional_keys__` misses NotRequired under `from __future__ import annotations`.
        marked = get_type_hints(record, include_extras=True).items()
        optional = [key for key, hint in marked if get_origin(hint) is NotRequired]
        return _struct(name, columns, [*optional, *getattr(record, "__optional_keys__", ())])

    def _message(self) -> _Column:
        columns = dict.fromkeys(self._message_keys, _SCALARS[str])
        name = "a message (list[dict[str, Any]] takes any keys)"
        return _struct(name, columns, ["reasoning_content"])


def _hints(annotated: Any) -> dict[str, Any]:
    try:
        return get_type_hints(annotated)
    except Exception as error:  # An annotation is any expression.
        raise BatchspecError(
            f"cannot read the annotations of {annotated.__name__}: {error}"
        ) from None


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_record(hint: Any) -> bool:
    """`typing.is_typeddict` does not know the TypedDict of typing_extensions."""
    return (
        isinstance(hint, type)
        and not get_origin(hint)
        and (_field_names(hint) is not None or hasattr(hint, "__optional_keys__"))
    )


def _field_names(kind: type) -> list[str] | None:
    """The fields of a dataclass or a pydantic model, and None for any other type."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind.model_fields) if issubclass(kind, BaseModel) else None


def _struct(name: str, columns: Mapping[str, _Column], optional: Sequence[str]) -> _Column:
    def cell(value: Any) -> object:
        if (names := _field_names(type(value))) is not None:
            value = {key: getattr(value, key) for key in names}
        if not isinstance(value, Mapping):
            raise _wrong(value, name)
        if extra := [key for key in value if key not in columns]:
            raise _Mismatch(f"has the key {extra[0]!r:.80}, which is not in {name}")
        if missing := [key for key in columns if key not in value and key not in optional]:
            raise _Mismatch(f"lacks the key {missing[0]!r} of {name}")
        return {key: _inside(f".{key}", columns[key], item) for key, item in value.items()}

    return _Column(pa.struct({key: column.dtype for key, column in columns.items()}), cell)


def _list(item: _Column) -> _Column:
    def cell(value: Any) -> object:
        if not isinstance(value, list | tuple | np.ndarray):
            raise _wrong(value, "a list")
        return [_inside(f"[{index}]", item, each) for index, each in enumerate(value)]

    return _Column(pa.list_(item.dtype), cell)


def _inside(step: str, column: _Column, value: object) -> object:
    try:
        return column.cell(value)
    except _Mismatch as mismatch:
        mismatch.path = step + mismatch.path
        raise


def _json(value: object) -> object:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _Mismatch(f"is not JSON: {error}") from None
    return None if value is None else _SCALARS[str].cell(text)


def _scalar(
    dtype: pa.DataType, name: str, fits: Callable[[Any], bool], plain: Callable[[Any], object]
) -> _Column:
    def cell(value: Any) -> object:
        if not fits(value):
            raise _wrong(value, name)
        return plain(value)

    return _Column(dtype, cell)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and -(2**63) <= int(value) < 2**63


def _wrong(value: object, expected: str) -> _Mismatch:
    return _Mismatch(f"is {value!r:.80}, not {expected}")


_SCALARS: dict[Any, _Column] = {
    str: _scalar(pa.string(), "text", lambda x: isinstance(x, str) and is_unicode(x), str.__str__),
    int: _scalar(pa.int64(), "a 64-bit integer", _is_integer, int),
    float: _scalar(pa.float64(), "a number", lambda x: isinstance(x, Real), float),
    bool: _scalar(pa.bool_(), "a bool", lambda x: isinstance(x, bool | np.bool_), bool),
    bytes: _scalar(pa.binary(), "bytes", lambda x: isinstance(x, bytes | bytearray), bytes),
    date: _scalar(
        pa.date32(),
        "a date",
        lambda x: isinstance(x, date) and not isinstance(x, datetime),
        lambda x: x,
    ),
}
