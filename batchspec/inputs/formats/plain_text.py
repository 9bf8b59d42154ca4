"""Plain text: one prompt a line."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from batchspec.inputs.formats.batching import parse_wanted
from batchspec.inputs.formats.lines import Lines
from batchspec.inputs.formats.protocol import Chunk, Wanted
from batchspec.inputs.formats.text_file import LongLine, TextFile, line_records

_SCHEMA = pa.schema({"prompt": pa.string()})


class PlainText(Lines):
    columns = _SCHEMA

    def _check(self, text: TextFile, raw: str | LongLine) -> None:
        text.checked(raw)

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        return parse_wanted(line_records(text.lines()), wanted, text.checked, _batch)


def _batch(prompts: Sequence[str | None]) -> pa.RecordBatch:
    return pa.record_batch([prompts], schema=_SCHEMA)
