"""Shows a value of any Arrow type as a text of bounded length."""

import json
from collections.abc import Iterable

import pyarrow as pa

_TEXT_CHARACTERS = 3000
_NESTED_CHARACTERS = 1500
_SHOWN_ITEMS = 12
_SHOWN_BYTES = 16


def clipped(text: str, characters: int) -> str:
    """Shorten a text by cutting its middle, since a completion's answer comes last."""
    if len(text) <= characters:
        return text
    half = characters // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} more characters …] {text[-half:]}"


def row_texts(row: pa.RecordBatch) -> dict[str, str | None]:
    return {
        name: cell_text(column[0])
        for name, column in zip(row.schema.names, row.columns, strict=True)
    }


def cell_text(value: pa.Scalar) -> str | None:
    if not value.is_valid:
        return None
    if isinstance(value, pa.StringScalar):
        return clipped(_decoded(value), _TEXT_CHARACTERS)
    return _nested(value, _NESTED_CHARACTERS)


def _decoded(value: pa.StringScalar) -> str:
    return str(value.as_buffer(), "utf-8", "replace")


def _nested(value: pa.Scalar, room: int) -> str:
    if not value.is_valid:
        return "null"
    if isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar):
        return _nested(value.value, room)
    if isinstance(value, pa.StringScalar):
        return json.dumps(clipped(_decoded(value), max(room // 2, 80)), ensure_ascii=False)
    if isinstance(value, pa.BinaryScalar):
        data = value.as_buffer()
        start = data[:_SHOWN_BYTES].to_pybytes().hex(" ") + " …" * (len(data) > _SHOWN_BYTES)
        return f"({len(data):,} bytes: {start})" if start else "(0 bytes)"
    if isinstance(value, pa.StructScalar):
        fields = ((f"{field.name}: ", value[i]) for i, field in enumerate(value.type))
        return f"{{{_items(fields, len(value), room)}}}"
    if isinstance(value, pa.ListScalar):  # A map is a list scalar too.
        items = (("", item) for item in value.values[:_SHOWN_ITEMS])
        return f"[{_items(items, len(value), room)}]"
    try:
        plain = value.as_py()
    except (ValueError, OverflowError, KeyError):  # a time that Python cannot hold
        return f"({value.type}: {value.value})"
    return f"{plain:.6g}" if isinstance(plain, float) else str(plain)


def _items(items: Iterable[tuple[str, pa.Scalar]], count: int, room: int) -> str:
    shown: list[str] = []
    for label, item in items:
        if room <= 0:
            break
        shown.append(label + _nested(item, room))
        room -= len(shown[-1]) + 2
    if more := count - len(shown):
        shown.append(f"… {more:,} more")
    return ", ".join(shown)
