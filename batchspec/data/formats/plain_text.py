"""Plain text: one prompt a line."""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from batchspec.data.formats.batching import parse_all, parse_wanted
from batchspec.data.formats.protocol import Chunk, Scan, Tally, Wanted
from batchspec.data.formats.sequential import whole_digest
from batchspec.data.formats.text_file import TextFile, line_records
from batchspec.data.input_options import InputOptions

_SCHEMA = pa.schema({"prompt": pa.string()})


class PlainText:
    seeks = False

    def __init__(self, options: InputOptions) -> None:
        self._options = options

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return whole_digest(file)

    def scan(self, file: BinaryIO) -> Scan[None]:
        text, tally = TextFile(file, self._options), Tally()
        for _ in parse_all(line_records(text.lines()), text.checked, tally):
            pass
        text.confirm_encoding(tally.rows)
        return Scan(tally, _SCHEMA.names, None)

    def schema(self, files: Iterable[tuple[str, None]]) -> pa.Schema:
        return _SCHEMA

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        text = TextFile(file, self._options)
        return parse_wanted(line_records(text.lines()), wanted, text.checked, _batch)


def _batch(prompts: Sequence[str | None]) -> pa.RecordBatch:
    return pa.record_batch([prompts], schema=_SCHEMA)
