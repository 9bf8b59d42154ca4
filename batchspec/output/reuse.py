"""Reuses an earlier job's rows in a new job (`output.keep_from`), which generates only the rest."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchspec.core.errors import BatchspecError
from batchspec.inputs.cells import column_values
from batchspec.inputs.columns import stored, widened
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Source
from batchspec.output.counts import REASON_COUNTS
from batchspec.output.folder import OutputFolder, indices, open_part, part_batches, read_footer
from batchspec.output.manifest import Manifest
from batchspec.output.shards import GENERATION_COST, KeptRows, Ledger
from batchspec.output.stores.location import Location

log = logging.getLogger(__name__)

_BATCH_ROWS = 256


def earlier_manifest(folder: OutputFolder) -> Manifest:
    if (manifest := folder.manifest()) is None:
        raise BatchspecError(f"output.keep_from={folder.path} holds no job")
    return manifest


class EarlierJob:
    def __init__(
        self, folder: OutputFolder, source: Source, plan: InputPlan, schema: pa.Schema
    ) -> None:
        """The other arguments are the new job's, whose `plan` continues the earlier job's."""
        self._folder, self._source, self._plan, self._schema = folder, source, plan, schema
        self._manifest = earlier_manifest(folder)
        self.identity = f"the job of {self._manifest.job_id}"
        self.name = folder.path.resolve().name  # Parts record only this: a path may be private.
        self._inputs = self._manifest.input.schema
        # Each input column has a name in the output, which a clash with a result may have changed.
        self._output_names = dict(zip(plan.schema.names, schema.names, strict=False))
        for path in folder.parts()[:1]:
            with open_part(path, self._manifest) as part:
                old = part.schema_arrow
            self._check_columns(old)

    def _check_columns(self, old: pa.Schema) -> None:
        where, results = self._folder.path, list(old)[len(self._inputs) :]
        new_results = {field.name: field for field in list(self._schema)[len(self._plan.schema) :]}
        pairs = zip(self._inputs.names, old.names, strict=False)
        renamed = {was for name, was in pairs if self._output_names.get(name) != was}
        if lost := renamed or {field.name for field in results} - new_results.keys():
            raise BatchspecError(
                f"the column {min(lost)} of {where} would be lost; keep that job's "
                "output.token_ids, other optional columns and prompt.truncate"
            )
        for field in results:
            if field.type != new_results[field.name].type:
                raise BatchspecError(
                    f"the column {field.name} of {where} has another type; keep that "
                    "job's sampling.json_schema, prompt.tools and output.reasoning"
                )
        # A recipe's column of this name is its own, and may be added like any other.
        if self._manifest.has_completions and "reasoning" in new_results.keys() - set(old.names):
            raise BatchspecError(
                f"the completions in {where} still hold their thinking, so "
                "output.reasoning must stay false"
            )

    def kept_rows(self, redo: Sequence[str]) -> KeptRows | None:
        """Estimates the work that the old rows need, if the input has gained rows after them."""
        manifest, rows = self._manifest, self._manifest.job_rows(None)
        if not rows or (self._plan.rows or 0) <= (manifest.input.rows or 0):
            return None

        def keepable_in(path: Location) -> int:
            with open_part(path, manifest) as part:
                footer = read_footer(part)
                redone = sum(footer.get(REASON_COUNTS[reason], 0) for reason in redo)
                return int(part.metadata.num_rows - redone)

        keepable = sum(self._folder.read_each(self._folder.parts(), keepable_in))
        generated = max(0, 1 - keepable / (rows * manifest.samples))
        return KeptRows(rows, 1 + round(generated * (GENERATION_COST - 1)))

    def reusable_rows(self, ledger: Ledger, redo: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the rows that the ledger lacks, in the new schema, and adds them to the ledger.

        Rows whose finish reason is in `redo` are left out. So are those whose input has changed,
        which can happen only if the input is a job that was itself continued into new parts.
        """
        is_rewritten = self._plan.of_parts and not self._plan.has_files_of(self._manifest.input)
        hashes, changed = cache(lambda: self._input_hashes(ledger)), 0
        for batch in self._batches(ledger):
            rows, samples = indices(batch)
            bad = pc.is_in(batch["finish_reason"], pa.array(redo, pa.string()))
            keep = ledger.lacks(rows, samples) & ~np.asarray(bad)
            if not keep.any():
                continue
            table = self._widen(batch.filter(keep))
            if is_rewritten:
                columns = [table[self._output_names[name]] for name in self._inputs.names]
                is_same = _hashes(columns) == hashes()[rows[keep] - ledger.rows.start]
                table, changed = table.filter(is_same), changed + int((~is_same).sum())
            if len(table):
                ledger.add(*indices(table))
                yield table
        if changed:
            log.warning(
                "%s rows of %s are generated again, since the input now has another row at their "
                "row_index",
                f"{changed:,}",
                self._folder.path,
            )

    def _batches(self, ledger: Ledger) -> Iterator[pa.RecordBatch]:
        for path in self._folder.parts():
            with open_part(path, self._manifest) as part:
                least, most = read_footer(part).get("row_index", (0, ledger.rows.stop))
                if ledger.wanted(least, most + 1):
                    yield from part_batches(part, _BATCH_ROWS)

    def _input_hashes(self, ledger: Ledger) -> NDArray[np.int64]:
        """Hashes the old columns of the shard's input rows, as far as the earlier job reached."""
        first, end = ledger.rows.start, self._manifest.job_rows(None)
        hashes = np.zeros(len(ledger.rows), np.int64)
        for chunk in self._source.read(self._plan, lambda a, b: ledger.wanted(a, min(b, end))):
            places = np.asarray(chunk.numbers) - first
            ours = (places >= 0) & (places < len(hashes))
            batch = chunk.batch.filter(ours)
            hashes[places[ours]] = _hashes([stored(batch[name]) for name in self._inputs.names])
        return hashes

    def _widen(self, batch: pa.RecordBatch) -> pa.Table:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for field in self._inputs:
            name, kind = self._output_names[field.name], self._plan.schema.field(field.name).type
            try:
                columns[name] = widened(columns[name], field.type, kind)
            except pa.ArrowException as error:
                raise BatchspecError(
                    f"the new files change the type of {name}, and a value in {self._folder.path} "
                    f"does not fit it: {error}"
                ) from None

        def column(field: pa.Field) -> pa.Array:
            if field.name in columns:
                return columns[field.name].cast(field.type)
            nulls = pa.nulls(len(batch), field.type)
            return nulls.fill_null(0) if field.name == "truncated_tokens" else nulls

        return pa.Table.from_arrays([*map(column, self._schema)], schema=self._schema)


def _hashes(columns: Sequence[pa.Array]) -> NDArray[np.int64]:
    rows = zip(*map(column_values, columns), strict=True)
    return np.array([hash(repr(row)) for row in rows], np.int64)
