"""Reuses an earlier job's rows in a new job (`output.keep_from`), which generates only the rest."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchspec.core.errors import BatchspecError
from batchspec.inputs.plan import InputPlan
from batchspec.output.folder import OutputFolder, indices, open_part, part_batches, read_footer
from batchspec.output.shards import Ledger

_BATCH_ROWS = 256


class EarlierJob:
    def __init__(self, folder: OutputFolder, plan: InputPlan, schema: pa.Schema) -> None:
        """`plan` and `schema` are the new job's."""
        self._folder, self._schema = folder, schema
        self.name = folder.path.resolve().name  # Parts record only this: a path may be private.
        if (manifest := folder.manifest()) is None:
            raise BatchspecError(f"output.keep_from={folder.path} holds no job")
        if difference := manifest.input.difference(plan):
            raise BatchspecError(
                f"the job in {folder.path} read another input: {difference}. "
                "New rows need a job of their own."
            )
        self._manifest, self.identity = manifest, f"the job of {manifest.job_id}"
        for path in folder.parts()[:1]:
            with open_part(path, manifest) as part:
                stored, inputs = part.schema_arrow, len(plan.schema)
            names = stored.names
            # A new result column can force an input column to be renamed.
            renamed = set(names[:inputs]) - set(schema.names[:inputs])
            if lost := renamed or set(names) - set(schema.names):
                raise BatchspecError(
                    f"the column {min(lost)} of {folder.path} would be lost; keep that job's "
                    "output.token_ids, other optional columns and prompt.truncate"
                )
            for field in list(stored)[inputs:]:
                if field.type != schema.field(field.name).type:
                    raise BatchspecError(
                        f"the column {field.name} of {folder.path} has another type; keep that "
                        "job's sampling.json_schema, prompt.tools and output.reasoning"
                    )
            if "reasoning" in set(schema.names[inputs:]) - set(names):
                raise BatchspecError(
                    f"the completions in {folder.path} still hold their thinking, so "
                    "output.reasoning must stay false"
                )

    def reusable_rows(self, ledger: Ledger, redo: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the rows that the ledger lacks, in the new schema, and adds them to the
        ledger.

        Rows whose finish reason is in `redo` are left out.
        """
        for path in self._folder.parts():
            with open_part(path, self._manifest) as part:
                least, most = read_footer(part).get("row_index", (0, ledger.rows.stop))
                if not ledger.wanted(least, most + 1):
                    continue
                for batch in part_batches(part, _BATCH_ROWS):
                    rows, samples = indices(batch)
                    bad = pc.is_in(batch["finish_reason"], pa.array(redo, pa.string()))
                    keep = ledger.lacks(rows, samples) & ~np.asarray(bad)
                    if keep.any():
                        ledger.add(rows[keep], samples[keep])
                        yield self._widen(batch.filter(keep))

    def _widen(self, batch: pa.RecordBatch) -> pa.Table:
        def column(field: pa.Field) -> pa.Array:
            if field.name in batch.schema.names:
                return batch[field.name].cast(field.type)
            nulls = pa.nulls(len(batch), field.type)
            return nulls.fill_null(0) if field.name == "truncated_tokens" else nulls

        return pa.Table.from_arrays([*map(column, self._schema)], schema=self._schema)
