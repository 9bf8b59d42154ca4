"""The output's columns: the input's, then the results."""

from collections.abc import Sequence

import pyarrow as pa

from batchspec.completion import Completion
from batchspec.data.json_column import stored, stored_type

_RESULT_FIELDS = [
    pa.field("row_index", pa.int64()),
    pa.field("sample_index", pa.int32()),
    pa.field("completion", pa.string()),
    pa.field("finish_reason", pa.string()),
    pa.field("error", pa.string()),
    pa.field("prompt_tokens", pa.int32()),
    pa.field("completion_tokens", pa.int32()),
    pa.field("num_steps", pa.int32()),
    pa.field("num_spec_steps", pa.int32()),
    pa.field("num_draft_tokens", pa.int32()),
    pa.field("num_accepted_draft_tokens", pa.int32()),
    pa.field("mean_acceptance_length", pa.float64()),
    pa.field("draft_acceptance_rate", pa.float64()),
    pa.field("acceptance_histogram", pa.list_(pa.int32())),
]
_TOKEN_IDS = pa.field("token_ids", pa.list_(pa.int32()))
_TRUNCATED = pa.field("truncated_tokens", pa.int32())


class OutputColumns:
    """One schema for every part, fixed before anything is generated."""

    def __init__(self, inputs: pa.Schema, token_ids: bool, truncating: bool) -> None:
        self._results = [*_RESULT_FIELDS, *[_TOKEN_IDS] * token_ids, *[_TRUNCATED] * truncating]
        # Some readers, DuckDB among them, do not tell column names apart by case.
        ours = {field.name for field in self._results}
        taken = ours | {name.lower() for name in inputs.names}
        fields = []
        for field in inputs:
            name = field.name
            if name.lower() in ours:
                while name.lower() in taken:
                    name = f"input_{name}"
                taken.add(name.lower())
            fields.append(field.with_name(name).with_type(stored_type(field.type)))
        self.schema = pa.schema(fields + self._results)

    def table(
        self,
        rows: Sequence[pa.RecordBatch],
        completions: Sequence[Completion],
        truncated: Sequence[int],
    ) -> pa.Table:
        """`rows` holds each completion's input row. The result shares no memory with them."""
        columns = pa.Table.from_batches(rows).combine_chunks().columns
        if len(rows) == 1:  # nothing was combined, so this is still a view of a whole batch
            columns = [pa.concat_arrays(column.chunks) for column in columns]
        columns = [stored(column) for column in columns]
        for field in self._results:
            attribute = "text" if field.name == "completion" else field.name
            values = (
                truncated if field is _TRUNCATED else [getattr(c, attribute) for c in completions]
            )
            columns.append(pa.array(values, field.type))
        return pa.Table.from_arrays(columns, schema=self.schema)
