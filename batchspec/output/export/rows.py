"""Reads the rows that an export holds: chosen, cut to their columns, and in the input's order."""

from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from batchspec.core.errors import BatchspecError
from batchspec.inputs.columns import find_column
from batchspec.output.counts import row_counts
from batchspec.output.export.options import ExportOptions
from batchspec.output.export.predicate import Predicate
from batchspec.output.export.sort import in_order
from batchspec.output.folder import OutputFolder, indices, open_part, part_batches, read_footer
from batchspec.output.manifest import Manifest

# A window of rows is sorted in memory, and a few windows' worth is read at a time.
_WINDOW_BYTES, _WINDOW_ROWS, _BATCH_WINDOWS = 8 * 2**20, 1024, 8


class ExportRows:
    """Covers the parts that are committed when it is built. Building it reads only footers."""

    def __init__(self, folder: OutputFolder, manifest: Manifest, options: ExportOptions) -> None:
        self._manifest, self._parts = manifest, folder.parts()
        self.committed = 0  # the number of rows in the parts
        self.counts = Counter[str]()  # These count the exported rows, once `tables` has ended.
        self._stored, self._row_bytes = pa.schema([]), 1
        for path in self._parts:
            with open_part(path, manifest) as part:
                self._add_footer(str(path), part.schema_arrow, part.metadata)
        names = self._stored.names
        if not names and options.format != "openai":
            raise BatchspecError(f"{folder.path} has no rows to export")
        chosen = [find_column(name, names, "export.columns") for name in options.columns or names]
        if len(set(chosen)) < len(chosen):
            raise BatchspecError("export.columns names a column twice")
        self.schema = pa.schema(map(self._stored.field, chosen))
        self.inputs = set(names[: len(manifest.input.schema)])  # the columns that the input gave
        self._predicate = Predicate(options.where, self._stored) if options.where else None

    def tables(self, scratch: Path) -> Generator[pa.Table, None, None]:
        window_rows = min(max(_WINDOW_BYTES // self._row_bytes, 1), _WINDOW_ROWS)
        return in_order(self._batches(window_rows * _BATCH_WINDOWS), window_rows, scratch)

    def _add_footer(self, path: str, schema: pa.Schema, metadata: pq.FileMetaData) -> None:
        if not self._stored.names:
            self._stored = schema.remove_metadata()
        elif not self._stored.equals(schema):
            raise BatchspecError(
                f"the columns of {path} differ in name or type from those of {self._parts[0]}; "
                "delete the part that was rewritten, and run the job again"
            )
        self.committed += metadata.num_rows
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            self._row_bytes = max(self._row_bytes, group.total_byte_size // max(group.num_rows, 1))

    def _batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the chosen rows and columns as they are stored, with their positions last."""
        for path in tqdm(self._parts, unit="part", disable=None, leave=False):
            with open_part(path, self._manifest) as part:
                is_kept = "kept_from" in read_footer(part)
                for batch in part_batches(part, rows):
                    batch = self._predicate.filter(batch) if self._predicate else batch
                    self.counts.update(row_counts(batch), kept=len(batch) * is_kept)
                    row_indices, sample_indices = indices(batch)
                    positions = row_indices * self._manifest.samples + sample_indices
                    columns = [*batch.select(self.schema.names).columns, positions]
                    schema = self.schema.append(pa.field("position", pa.int64()))
                    yield pa.RecordBatch.from_arrays(columns, schema=schema)
