"""Digests of a large Parquet file's row groups, so that a shard can check just its own rows."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from batchspec.inputs.formats.base import Extent
from batchspec.inputs.plan import Span

MAX_HASHED_BYTES = 4 * 2**30  # Planning reads no more Parquet data than this, over all files.
_SPAN_BYTES = 8 * 2**20  # Smaller row groups are joined, which keeps the manifest short.
_BLOCK = 2**20


def hash_spans(file: BinaryIO, extents: Iterable[Extent]) -> tuple[Span, ...]:
    """`extents` are consecutive, and start at the file's first row."""
    spans, first_row = [], 0
    for rows, offset, size in _joined(extents):
        spans.append(Span(first_row, rows, offset, size, _digest(file, offset, size)))
        first_row += rows
    return tuple(spans)


def is_intact(file: BinaryIO, span: Span) -> bool:
    return _digest(file, span.offset, span.size) == span.digest


def _joined(extents: Iterable[Extent]) -> Iterator[Extent]:
    """Joins neighbouring row groups until they cover at least `_SPAN_BYTES`."""
    rows = start = end = 0
    for count, offset, size in extents:
        start, end = (
            (min(start, offset), max(end, offset + size)) if rows else (offset, offset + size)
        )
        rows += count
        if end - start >= _SPAN_BYTES:
            yield Extent(rows, start, end - start)
            rows = 0
    if rows:
        yield Extent(rows, start, end - start)


def _digest(file: BinaryIO, offset: int, size: int) -> str:
    state = hashlib.sha256()
    file.seek(offset)
    while size and (block := file.read(min(size, _BLOCK))):
        state.update(block)
        size -= len(block)
    return state.hexdigest()[:32]
