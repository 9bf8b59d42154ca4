"""The output's columns: the input's, then the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.core.work import Reply
from batchspec.inputs.columns import stored, stored_type
from batchspec.text.chat.messages import Message
from batchspec.text.chat.tools import Tool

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
_IDS, _LOGPROBS = pa.list_(pa.int32()), pa.list_(pa.float32())
_NO_LOGPROBS, _PLAIN_REPLY, _DEFAULT_SAMPLING = LogprobsConfig(), Reply(), Sampling()


@dataclass(frozen=True, slots=True)
class InputRow:
    values: pa.RecordBatch  # one row
    size: int  # the row's share of its input batch's bytes
    truncated_tokens: int
    # The rest is needed only for the columns in derived/responses.py.
    reply: Reply = _PLAIN_REPLY
    sampling: Sampling = _DEFAULT_SAMPLING
    tools: Sequence[Tool] = ()
    reads_calls: bool = False  # whether tool calls are looked for in the completion
    messages: Sequence[Message] | None = None
    continues: bool = False  # whether the completion continues the last message
    prompt: str | None = None


class DerivedColumns(Protocol):
    """Result columns that are not fields of a `Completion`."""

    fields: list[pa.Field]

    def values(
        self, rows: Sequence[InputRow], completions: Sequence[Completion]
    ) -> Mapping[str, pa.Array]:
        """An array for each of `fields`, and for any usual column whose values it replaces."""
        ...


class OutputColumns:
    """One schema for every part, fixed before anything is generated."""

    def __init__(
        self,
        inputs: pa.Schema,
        token_ids: bool,
        truncating: bool,
        logprobs_config: LogprobsConfig = _NO_LOGPROBS,
        derived: Sequence[DerivedColumns] = (),
        completion: bool = True,  # A recipe or scoring has other columns in its place.
    ) -> None:
        optional = [
            ("token_ids", _IDS, token_ids),
            ("truncated_tokens", pa.int32(), truncating),
            *((field.name, field.type, True) for group in derived for field in group.fields),
            ("logprobs", _LOGPROBS, logprobs_config.logprobs),
            ("top_token_ids", pa.list_(_IDS), logprobs_config.top_logprobs > 0),
            ("top_logprobs", pa.list_(_LOGPROBS), logprobs_config.top_logprobs > 0),
            ("prompt_logprobs", _LOGPROBS, logprobs_config.prompt_logprobs),
        ]
        self._results = [
            field for field in _RESULT_FIELDS if completion or field.name != "completion"
        ]
        self._results += [pa.field(name, dtype) for name, dtype, on in optional if on]
        self._derived = derived
        # Some readers, DuckDB among them, do not tell column names apart by case.
        ours: set[str] = set()
        for field in self._results:
            if field.name.lower() in ours:
                raise BatchspecError(f"the output would have two columns named {field.name!r}")
            ours.add(field.name.lower())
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

    def table(self, rows: Sequence[InputRow], completions: Sequence[Completion]) -> pa.Table:
        """Join each completion to its input row in `rows`. The table shares no memory with them."""
        columns = pa.Table.from_batches([row.values for row in rows]).combine_chunks().columns
        if len(rows) == 1:  # A single row is not copied above, and is still a view of its batch.
            columns = [pa.concat_arrays(column.chunks) for column in columns]
        known: dict[str, Sequence[object]] = {
            "truncated_tokens": [row.truncated_tokens for row in rows],
            "completion": [completion.text for completion in completions],
            # An error may quote half of a surrogate pair, which Arrow cannot store.
            "error": [c.error and c.error.encode(errors="backslashreplace") for c in completions],
        }
        arrays: dict[str, pa.Array] = {}
        for group in self._derived:
            arrays |= group.values(rows, completions)
        columns = [stored(column) for column in columns]
        for field in self._results:
            if field.name not in arrays:
                values = known.get(field.name) or [getattr(c, field.name) for c in completions]
                arrays[field.name] = pa.array(values, field.type)
            columns.append(arrays[field.name])
        return pa.Table.from_arrays(columns, schema=self.schema)
