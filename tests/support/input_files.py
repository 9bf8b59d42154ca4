"""Reads input as a job does, without a model."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from batchspec.core.errors import BatchspecError
from batchspec.inputs.columns import stored, stored_type
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import open_source


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def source_of(path=None, columns=("prompt",), output="out", **options):
    return open_source(InputOptions(path=path, **options), Path(output), columns)


def chunks_of(path=None, rows=range(10**9), **options):
    """Planned by one task and read by another."""
    plan = InputPlan.from_json(json.loads(json.dumps(source_of(path, **options).plan().to_json())))
    wanted = lambda start, stop: start < rows.stop and stop > rows.start  # noqa: E731
    chunks = list(source_of(path, **options).read(plan, wanted))
    assert all(chunk.batch.schema == plan.schema for chunk in chunks)
    return plan, chunks


def rows_of(path=None, **options):
    """Each row as the prompt sees it, or its fault."""
    plan, chunks = chunks_of(path, **options)
    rows = []
    for chunk in chunks:
        assert chunk.start == len(rows)
        rows += [chunk.faults.get(i, row) for i, row in enumerate(chunk.batch.to_pylist())]
    assert plan.rows in (len(rows), None)
    return rows


def prompts_of(path=None, **options):
    return [row if isinstance(row, str) else row["prompt"] for row in rows_of(path, **options)]


def passthrough_of(path):
    """The input's columns as the output holds them."""
    plan, chunks = chunks_of(path)
    table = pa.Table.from_batches([chunk.batch for chunk in chunks])
    schema = pa.schema((field.name, stored_type(field.type)) for field in plan.schema)
    return pa.Table.from_arrays([stored(column) for column in table.columns], schema=schema)


def refusal(path=None, **options):
    with pytest.raises(BatchspecError) as caught:
        rows_of(path, **options)
    return str(caught.value)
