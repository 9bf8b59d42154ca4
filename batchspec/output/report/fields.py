"""Finds the values that a job wrote, in whatever columns its parts have."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# These columns describe the generation, and not what was generated. With the prefix, they are those
# of a job whose output was read as input.
STATISTIC = re.compile(
    r"(input_)*((prompt|completion|truncated|cached|num_draft|num_accepted_draft)_tokens|num_(spec_)?steps"
    r"|mean_acceptance_length|draft_acceptance_rate|acceptance_histogram"
    r"|(top_)?token_ids|(top_|prompt_)?logprobs)"
)
_BOOKKEEPING = ("row_index", "sample_index", "finish_reason", "error")
# In a job of completions, these only repeat those or the input, or are made up for each call.
REPEATS = re.compile(r"prompt|(messages|tools)\[\].*|tool_calls\[\]\.(id|type)")
LIKELIEST = "likeliest choice"
# A field has a name like `answer.tags[]`, its values, and the row of the batch that each is in.
Field = tuple[str, pa.Array, NDArray[np.int64]]


def result_columns(schema: pa.Schema, inputs: int) -> list[str]:
    """`inputs` is the number of columns, at the start of the schema, that the input gave."""
    results = schema.names[inputs:]
    return [name for name in results if name not in _BOOKKEEPING and not STATISTIC.fullmatch(name)]


def fields_of(batch: pa.RecordBatch, columns: list[str]) -> Iterator[Field]:
    """Yields each text, number and boolean inside `columns`, without the rows that failed."""
    rows = np.flatnonzero(pc.not_equal(batch["finish_reason"], "error"))
    for name in columns:
        column = batch[name].take(rows)
        if name == "choice_probs" and _is_struct_of_floats(column.type):
            scored = np.flatnonzero(column.is_valid())
            likeliest = np.argmax([*map(np.asarray, column.take(scored).flatten())], axis=0)
            yield LIKELIEST, pa.array(column.type.names).take(likeliest), rows[scored]
        yield from _leaves(name, column, rows)


def _leaves(name: str, values: pa.Array, rows: NDArray[np.int64]) -> Iterator[Field]:
    kind, types = values.type, pa.types
    if isinstance(kind, pa.JsonType):
        yield name, values.storage, rows
    elif types.is_struct(kind):
        for child, inner in zip(kind.names, values.flatten(), strict=True):
            yield from _leaves(f"{name}.{child}", inner, rows)
    elif types.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        yield from _leaves(name, values.cast(entries), rows)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = np.asarray(pc.list_value_length(values).fill_null(0))
        if lengths.any():  # `flatten` fails on an extension type if there is no item.
            yield from _leaves(f"{name}[]", values.flatten(), rows.repeat(lengths))
    elif is_text(kind) or is_number(kind) or types.is_boolean(kind):
        yield name, values, rows


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _is_struct_of_floats(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and {field.type for field in kind} == {pa.float64()}
