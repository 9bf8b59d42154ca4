"""OpenAI batch files. A body stays JSON text, since bodies differ and their key order matters."""

import json
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from batchspec.core.errors import RowError
from batchspec.inputs.formats.base import Chunk, Wanted, parse_wanted
from batchspec.inputs.formats.json import Row, parse_object
from batchspec.inputs.formats.text import LineFormat, LongLine, TextFile, line_records

_KINDS = {"custom_id": str, "method": str, "url": str, "body": dict}
_SCHEMA = pa.schema(dict.fromkeys(_KINDS, pa.string()))


class OpenAIBatch(LineFormat):
    columns = _SCHEMA

    def _check(self, text: TextFile, raw: str | LongLine) -> None:
        if fault := _fault(parse_object(text, raw)):
            raise RowError(fault)

    def read(
        self, file: BinaryIO, schema: pa.Schema, wanted: Wanted, dialect: str | None
    ) -> Iterator[Chunk]:
        """An object with the wrong keys keeps its columns, so that its error has a custom_id."""
        text = TextFile(file, self._options)
        faults: dict[int, str] = {}  # They belong to the batch that was built last.

        def build(rows: Sequence[Row | None]) -> pa.RecordBatch:
            faults.clear()
            for offset, row in enumerate(rows):
                if row is not None and (fault := _fault(row)):
                    faults[offset] = f"bad_row: {fault}"
            columns = [[_text(row.get(key)) if row else None for row in rows] for key in _KINDS]
            return pa.record_batch(columns, schema=_SCHEMA)

        records = line_records(text.lines())
        for chunk in parse_wanted(records, wanted, lambda raw: parse_object(text, raw), build):
            yield Chunk(chunk.start, chunk.batch, {**chunk.faults, **faults})


def _fault(row: Row) -> str | None:
    for key, kind in _KINDS.items():
        if not isinstance(row.get(key), kind):
            return f"its {key} is missing, or is not {'text' if kind is str else 'an object'}"
    if others := row.keys() - _KINDS:
        return f"it has the key {min(others)[:80]!r}, besides {', '.join(_KINDS)}"
    return None


def _text(value: object) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
