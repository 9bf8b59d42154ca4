"""What the formats share that have one row a line, and columns of their own choosing."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import BinaryIO, ClassVar

import pyarrow as pa

from batchspec.core.digests import whole_digest
from batchspec.inputs.formats.batching import parse_all
from batchspec.inputs.formats.protocol import Scan, Tally
from batchspec.inputs.formats.text_file import LongLine, TextFile, line_records
from batchspec.inputs.options import InputOptions


class Lines(ABC):
    seeks = False
    columns: ClassVar[pa.Schema]

    def __init__(self, options: InputOptions) -> None:
        self._options = options

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return whole_digest(file)

    def scan(self, file: BinaryIO) -> Scan[None]:
        text, tally = TextFile(file, self._options), Tally()
        for _ in parse_all(line_records(text.lines()), partial(self._check, text), tally):
            pass
        text.confirm_encoding(tally.rows)
        return Scan(tally, self.columns.names, None)

    def schema(self, files: Iterable[tuple[str, None]]) -> pa.Schema:
        return self.columns

    @abstractmethod
    def _check(self, text: TextFile, raw: str | LongLine) -> None:
        """Raises RowError for a malformed line."""
