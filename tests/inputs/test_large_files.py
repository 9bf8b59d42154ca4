"""How much of a large file is held or parsed at a time."""

import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.inputs.formats import json as json_format
from batchspec.inputs.formats.base import BATCH_BYTES
from input_files import (
    chunks_of,
    json_lines,
    source_of,
    write,
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.csv"])
def test_large_rows_come_in_small_batches(name):
    table = pa.table({"prompt": ["a"] * 40, "trace": ["x" * 2**20] * 40})
    if name == "a.parquet":
        pq.write_table(table, name, dictionary_pagesize_limit=2**24)
        assert pq.read_metadata(name).row_group(0).total_byte_size < 2**22  # the size is hidden
    elif name == "a.arrow":
        with pa.ipc.new_file(name, table.schema) as file:
            file.write_table(table)
    elif name == "a.jsonl":
        write(name, json_lines(table.to_pylist()))
    else:
        write(name, "prompt,trace\n" + f"a,{'x' * 2**20}\n" * 40)
    _, chunks = chunks_of(name)
    assert max(chunk.batch.get_total_buffer_size() for chunk in chunks) <= BATCH_BYTES
    assert pa.Table.from_batches([chunk.batch for chunk in chunks]) == table


def test_parquet_never_decodes_a_whole_row_group_that_a_dictionary_made_small():
    trace = pa.DictionaryArray.from_arrays([0] * 2200, ["x" * 2**20])
    pq.write_table(pa.table({"prompt": trace}), "a.parquet", store_schema=False)
    source, before = source_of("a.parquet"), pa.total_allocated_bytes()
    chunks = source.read(source.plan(), lambda start, stop: start < 100)
    assert max(pa.total_allocated_bytes() - before for _ in chunks) < 2**26


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_file_is_never_held_whole(name):
    rows = [{"prompt": "word " * 400}] * 5000
    text = {"a.json": json.dumps(rows), "a.jsonl": json_lines(rows)}
    source = source_of(write(name, text.get(name, "prompt\n" + f"{rows[0]['prompt']}\n" * 5000)))
    tracemalloc.start()
    try:
        count = sum(len(chunk.batch) for chunk in source.read(source.plan(), lambda a, b: True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count >= 5000 and peak < 4e6  # of 10 MB


def test_unwanted_rows_are_not_parsed(monkeypatch):
    source = source_of(write("a.jsonl", json_lines({"prompt": str(i)} for i in range(5000))))
    plan, parsed, decode = source.plan(), [], json_format._decode
    monkeypatch.setattr(json_format, "_decode", lambda text: parsed.append(text) or decode(text))
    (chunk,) = source.read(plan, lambda start, stop: start <= 3000 < stop)
    assert chunk.batch["prompt"][3000 - chunk.start].as_py() == "3000"
    assert len(parsed) == len(chunk.batch)
