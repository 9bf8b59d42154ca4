"""The columns of the input, unified over its files."""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.errors import BatchspecError


def unify(files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The schema that holds every file's. Each column is nullable, since some rows may lack it."""
    known = pa.schema([])
    for source, schema in files:
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise BatchspecError(f"{source} has two columns named {repeated[0]!r}")
        own = pa.schema(zip(_spelled(schema.names, known), map(decoded, schema.types), strict=True))
        try:
            known = pa.unify_schemas([known, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise BatchspecError(f"{source} disagrees with the files before it: {error}") from None
    _check_writable(known)
    return known


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema == schema:
        return batch
    own = dict(zip(_spelled(batch.schema.names, schema), batch.columns, strict=True))
    columns = [
        own[f.name].cast(f.type) if f.name in own else pa.nulls(len(batch), f.type) for f in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def decoded(kind: pa.DataType) -> pa.DataType:
    """Rows from many dictionaries meet in one part, where their indices could overflow."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def folded(name: str) -> str:
    """Names that fold alike mean one column, unless a file has both."""
    return name.strip().casefold()


def _spelled(names: list[str], known: pa.Schema) -> list[str]:
    exact, counts = set(known.names), Counter(map(folded, names))
    spellings = {folded(name): name for name in reversed(known.names)}
    return [
        name if name in exact or counts[folded(name)] > 1 else spellings.get(folded(name), name)
        for name in names
    ]


def _check_writable(schema: pa.Schema) -> None:
    """The manifest and the parts must both be able to hold it."""
    try:
        pa.ipc.read_schema(schema.serialize())
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
    except (pa.ArrowException, OSError) as error:
        raise BatchspecError(f"the input's columns cannot be written to Parquet: {error}") from None
