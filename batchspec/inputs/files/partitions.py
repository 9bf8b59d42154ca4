"""The columns that a hive-partitioned folder keeps in folder names such as `language=de`."""

import logging
from collections.abc import Collection, Sequence
from urllib.parse import unquote

import pyarrow as pa

from batchspec.inputs.columns import JsonColumn, normalize_name

log = logging.getLogger(__name__)

Partition = dict[str, str | None]
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(name: str, own_columns: Sequence[str]) -> Partition:
    """Reads the folders in a file's relative path. A column in the file takes precedence."""
    own = set(map(normalize_name, own_columns))
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals and normalize_name(unquote(key)) not in own
    }


def with_partition_fields(schema: pa.Schema, partitions: Collection[Partition]) -> pa.Schema:
    """Appends the partitions' columns. As in pyarrow, each is int32 if it can be, or else text."""
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        values = {partition.get(key) for partition in partitions}
        if key not in schema.names:
            texts = sorted(value for value in values if value is not None)
            schema = schema.append(pa.field(key, _inferred_type(key, texts)))
    return schema


def with_partition(batch: pa.RecordBatch, partition: Partition) -> pa.RecordBatch:
    """Fills in the partition's columns of a batch that has the plan's schema."""
    for key, text in partition.items():
        field = batch.schema.field(index := batch.schema.get_field_index(key))
        if isinstance(field.type, JsonColumn):
            column = field.type.array([text] * len(batch))
        else:
            column = pa.repeat(pa.scalar(text, pa.string()), len(batch)).cast(field.type)
        batch = batch.set_column(index, field, column)
    return batch


def _inferred_type(key: str, texts: list[str]) -> pa.DataType:
    try:
        numbers = pa.array(texts, pa.string()).cast(pa.int32()).to_pylist()
    except pa.ArrowInvalid:
        return pa.string()
    for text, number in zip(texts, numbers, strict=True):
        if text != str(number):
            log.warning("the partition %s=%s reads as %d, as in pyarrow", key, text, number)
            break
    return pa.int32() if texts else pa.string()
