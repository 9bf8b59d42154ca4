"""Finds the Arrow type of a JSON column from every value in it."""

from typing import Any

import pyarrow as pa

from batchspec.inputs.columns import JsonColumn

# Past these, a column is stored as JSON text. Objects keyed by data would otherwise grow the schema
# with every row, and Parquet readers refuse deep schemas.
_MAX_FIELDS = 1000
_MAX_TYPED_DEPTH = 16
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class _NoCommonType(Exception):
    pass


class _TypeNode:
    """Records the Python types seen at one path within a column's values."""

    __slots__ = ("fields", "greatest", "item", "kinds", "least")

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.least = self.greatest = 0  # These bound the integers seen.
        self.item: _TypeNode | None = None
        self.fields: dict[str, _TypeNode] = {}

    def arrow_type(self) -> pa.DataType:
        bound = 2**53 if float in self.kinds else 2**63  # The type would change a larger integer.
        if self.least < -bound or self.greatest >= bound:
            raise _NoCommonType
        if self.kinds == {int, float}:
            return pa.float64()
        if len(self.kinds) > 1:
            raise _NoCommonType
        if self.item is not None:
            return pa.list_(self.item.arrow_type())
        if dict in self.kinds:
            # Parquet has no empty struct, and DuckDB no fields that differ only in case.
            if not 0 < len(self.fields) == len({key.lower() for key in self.fields if key}):
                raise _NoCommonType
            return pa.struct({key: node.arrow_type() for key, node in self.fields.items()})
        return _SCALARS[next(iter(self.kinds), str)]

    def is_exact(self) -> bool:
        """Tells whether values read back from `arrow_type` as they were written."""
        plain = len(self.kinds) <= 1 and dict not in self.kinds
        return plain and (self.item is None or self.item.is_exact())


class ColumnType:
    def __init__(self) -> None:
        self._root: _TypeNode | None = _TypeNode()  # It becomes None if too wide or too deep.
        self._fields = 0

    def add(self, value: object) -> None:
        if self._root is not None:
            try:
                self._add(self._root, value, 0)
            except _NoCommonType:
                self._root = None

    def merge(self, other: "ColumnType") -> None:
        try:
            if self._root is None or other._root is None:
                raise _NoCommonType
            self._merge(self._root, other._root)
        except _NoCommonType:
            self._root = None

    def arrow_type(self) -> pa.DataType | None:
        """Returns None if the values have no type in common."""
        if self._root is None:
            return None
        try:
            kind = self._root.arrow_type()
        except _NoCommonType:
            return None
        return kind if self._root.is_exact() else JsonColumn(kind)

    def _add(self, node: _TypeNode, value: Any, depth: int) -> None:
        if value is None:
            return
        node.kinds.add(kind := type(value))
        if kind is int:
            if value > node.greatest:
                node.greatest = value
            elif value < node.least:
                node.least = value
        elif kind is dict or kind is list:
            if depth == _MAX_TYPED_DEPTH:
                raise _NoCommonType
            if kind is dict:
                for key, item in value.items():
                    self._add(node.fields.get(key) or self._new_field(node, key), item, depth + 1)
                return
            node.item = node.item or _TypeNode()
            # Only the extremes matter in a list of numbers, such as token ids.
            if len(value) > 2 and set(map(type, value)) in ({int}, {float}):
                value = min(value), max(value)
            for item in value:
                self._add(node.item, item, depth + 1)

    def _merge(self, node: _TypeNode, other: _TypeNode) -> None:
        node.kinds |= other.kinds
        node.least = min(node.least, other.least)
        node.greatest = max(node.greatest, other.greatest)
        if other.item is not None:
            node.item = node.item or _TypeNode()
            self._merge(node.item, other.item)
        for key, field in other.fields.items():
            self._merge(node.fields.get(key) or self._new_field(node, key), field)

    def _new_field(self, node: _TypeNode, key: str) -> _TypeNode:
        self._fields += 1
        if self._fields > _MAX_FIELDS:
            raise _NoCommonType
        return node.fields.setdefault(key, _TypeNode())
