"""Which rows an export holds, in which order, and with which types."""

import json
import os
import uuid
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

from batchspec.output.export.jsonl import json_lines
from cards import card_counts
from exports import EXPORT, read_export, shuffle_parts, snapshot

PARQUET, JSONL = (*EXPORT, "export.format=parquet"), (*EXPORT, "export.format=jsonl")
# Each has a column's values and the JSON of the first.
TYPES = {
    "nested": (pa.array([[{"a": 1, "A": [None, "é"]}], None]), '[{"a":1,"A":[null,"é"]}]'),
    "map": (pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())), '{"k":1}'),
    "int_map": (pa.array([[(7, [1])], []], pa.map_(pa.int8(), pa.list_(pa.int8()))), '{"7":[1]}'),
    "json": (pa.array(['{"a":\n1.10}', None], pa.json_()), '{"a": 1.10}'),
    "json_list": (pa.array([["[1]", None], None]).cast(pa.list_(pa.json_())), "[[1],null]"),
    "no_items": (pa.array([[], None], pa.list_(pa.string())).cast(pa.list_(pa.json_())), "[]"),
    "not_json": (pa.array(["NaN", "{"], pa.json_()), '"NaN"'),
    "binary": (pa.array([b"\xff\x00", None]), '"/wA="'),
    "fixed": (pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)), "[1.5,2.0]"),
    "zoned": (
        pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
        '"1970-01-01T09:00:00.000000001+0900"',
    ),
    "naive": (pa.array([datetime(2020, 1, 2), None]), '"2020-01-02T00:00:00.000000"'),
    "date": (pa.array([date(2020, 1, 2), None]), '"2020-01-02"'),
    "time": (pa.array([time(3, 4), None]), '"03:04:00.000000"'),
    "duration": (pa.array([5, None], pa.duration("ns")), '"5ns"'),
    "decimal": (pa.array([Decimal("1.10"), None], pa.decimal256(50, 2)), "1.10"),
    "half": (pa.array([0.5, None], pa.float16()), "0.5"),
    "single": (pa.array([0.1, 1e30], pa.float32()), "0.1"),
    "nan": (pa.array([float("nan"), float("-inf")]), "null"),
    "huge": (pa.array([2**64 - 1, 0], pa.uint64()), str(2**64 - 1)),
    "flag": (pa.array([True, None]), "true"),
    "nothing": (pa.nulls(2), "null"),
    "uuid": (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), f'"{uuid.UUID(int=1)}"'),
    "Text": (pa.array(["a\u2028\n", None], pa.large_string()), r'"a\u2028\n"'),
    "text": (pa.array([b"a\xff", b""]).view(pa.string()), r'"a\\xff"'),
}


def test_parquet_is_in_the_inputs_order_and_loads_with_its_card(jobs, rows, tmp_path):
    assert "60 of 60 rows are in out/export, in 1 file with a card" in jobs.main(*PARQUET)
    assert read_export("out/export").equals(rows)
    assert card_counts("out/export") == [60, 0, 58, 2, 116]
    assert sorted(os.listdir("out/export")) == [".batchspec-export.json", "README.md", "data"]
    jobs.main(*EXPORT, "export.path=one.parquet")
    assert pq.read_table("one.parquet").equals(rows)
    assert duckdb.sql("from 'one.parquet'").to_arrow_table()["id"] == rows["id"]
    jobs.main(*JSONL, "export.path=lines")
    datasets = pytest.importorskip("datasets")
    for folder in ("out/export", "lines"):
        loaded = datasets.load_dataset(folder, split="train", cache_dir=str(tmp_path / "cache"))
        assert loaded.to_list() == rows.to_pylist()


def test_columns_and_a_condition_choose_what_is_exported(jobs, rows):
    where = r"""finish_reason <> 'error' and "ID" % 2 = 0 and regexp_matches(prompt, ' \d$') -- a"""
    printed = jobs.main(*PARQUET, "export.columns=[Completion,id]", f"export.where={where}")
    assert "8 of 60 rows" in printed
    expected = rows.filter(pa.compute.is_in(rows["id"], pa.array([0, 2, 6, 8])))
    assert read_export("out/export").equals(expected.select(["completion", "id"]))
    assert card_counts("out/export") == [8, 0, 8, 0, 16]
    card = DatasetCard.load("out/export/README.md").text
    assert where in card and "| `id` | `int64` | From the input |" in card and "`noise`" not in card

    assert "the export is empty" in jobs.main(*PARQUET, "export.where=error = 'none such'")
    assert read_export("out/export").equals(rows[:0])


@pytest.mark.parametrize(("suffix", "size"), [("jsonl", 5000), ("parquet", 8000)])
def test_files_are_cut_at_their_size(jobs, rows, suffix, size):
    jobs.main(*EXPORT, f"export.format={suffix}", f"export.file_size={size // 1000}KB")
    files = sorted(Path("out/export/data").iterdir())
    count = len(files)
    assert count > 2
    assert [f.name for f in files] == [f"train-{i:05}-of-{count:05}.{suffix}" for i in range(count)]
    if suffix == "parquet":
        assert read_export("out/export").equals(rows)
    else:
        assert all(0.8 * size < file.stat().st_size <= size for file in files[:-1])
        lines = (line for file in files for line in file.read_text().splitlines())
        assert list(map(json.loads, lines)) == rows.to_pylist()


def test_every_type_survives(jobs):
    columns = {name: values for name, (values, _) in TYPES.items()}
    given = pa.table({"prompt": ["a", "b"], **columns})
    pq.write_table(pa.concat_tables([given] * 3), "in.parquet")
    jobs.run("sampling.max_tokens=1")
    rows = shuffle_parts()
    where = "map['k'] = 1 and json->>'a' is not null and zoned < '1971-01-01' and nested[1].a = 1"
    where += " and json_list[1] = '[1]'"
    jobs.main(*EXPORT, "export.path=r.parquet", f"export.where={where}")
    exported = pq.read_table("r.parquet")
    assert exported.schema.equals(rows.schema)
    assert exported.drop_columns("nan").equals(rows.take([0, 2, 4]).drop_columns("nan"))
    assert all(exported[name].type == values.type for name, values in columns.items())
    jobs.main(*JSONL, "export.path=r.jsonl")
    first, *others = Path("r.jsonl").read_text().splitlines()
    assert len(list(map(json.loads, others))) == 5
    assert [name for name, (_, text) in TYPES.items() if f'"{name}":{text},' not in first] == []
    for where, cause in [("text = 'a'", "cannot tell the columns"), ("half > 0", "Unsupported")]:
        assert cause in jobs.main(*PARQUET, f"export.where={where}", status=2)


def test_json_of_a_slice_has_only_its_own_values():
    batch = pa.record_batch({name: pa.concat_arrays([v] * 2) for name, (v, _) in TYPES.items()})
    assert list(json_lines(batch[2:])) == list(json_lines(batch[:2]))
    assert list(json_lines(batch[3:])) == list(json_lines(batch))[1:2]


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("true; COPY (SELECT 1) TO 'written.csv'", "one condition and no more"),
        ("true; SELECT 1", "one condition and no more"),
        ("true UNION SELECT 2", "one condition and no more"),
        ("id > 1 LIMIT 3", "one condition and no more"),
        ("id > 1 ORDER BY id", "one condition and no more"),
        ("true) OR (true", "not valid SQL"),
        ("id IN (FROM 'ids.csv')", "cannot use a subquery"),
        ("row_number() OVER () < 3", "cannot use a window function"),
        ("COLUMNS(*) IS NULL", "cannot use * or COLUMNS"),
        ("read_text('ids.csv') = ''", "table function"),
        ("count(id) > 1", "aggregate"),
        ("completion_tokens", "must be true or false, not INTEGER"),
        ('finish_reason = "stop"', "'single quotes'"),
        ("prompt::INT > 0", "Could not convert"),
    ],
)
def test_a_condition_is_only_a_condition(jobs, rows, where, cause):
    Path("ids.csv").write_text("id\n1\n")
    jobs.main("job=status", "output.dir=out")
    before = snapshot()
    assert cause in jobs.main(*PARQUET, f"export.where={where}", status=2)
    assert snapshot() == before


def test_a_function_that_takes_a_query_reads_no_file_either(jobs, rows):
    Path("ids.csv").write_text("private_name\n1\n")
    where = "error(json_serialize_plan('FROM read_csv(''ids.csv'')')::TEXT)::BOOLEAN"
    printed = jobs.main(*PARQUET, f"export.where={where}", status=2)
    assert "disabled by configuration" in printed and "private_name" not in printed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("export.format=csv", "one of parquet, jsonl, openai"),
        ("export.format=parquet export.path=r.jsonl", "but the export is Parquet"),
        ("export.format=openai export.path=r.parquet", "but the export is plain JSONL"),
        ("export.path=r.jsonl export.columns=[id]", "set export.format=jsonl"),
        ("export.path=r.parquet export.file_size=1GB", "needs a folder"),
        ("export.format=jsonl export.file_size=big", "like 500MB"),
        ("export.format=jsonl export.file_size=500", "at least 1KB"),
        ("export.format=jsonl export.columns=[id,nope]", "names 'nope'"),
        ("export.format=jsonl export.columns=[id,ID]", "a column twice"),
        ("export.format=jsonl export.columns=[]", "a list of different columns"),
        ("export.format=jsonl export.allow_partial=maybe", "true or false"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(jobs, rows, settings, cause):
    assert cause in jobs.main(*EXPORT, *settings.split(), status=2)


def test_an_unfinished_job_is_exported_only_on_request(jobs, rows):
    Path("out/data/part-00000-000002.parquet").unlink()
    left = pq.read_table("out/data")
    assert "export.allow_partial=true" in jobs.main(*PARQUET, status=75)
    assert not Path("out/export").exists()
    assert "finished 40 of 60 rows" in jobs.main(*PARQUET, "export.allow_partial=true")
    assert read_export("out/export").equals(
        left.sort_by([("id", "ascending"), ("sample_index", "ascending")])
    )
    assert "partial.** The job had finished 40 of 60" in Path("out/export/README.md").read_text()

    jobs.main(*EXPORT, "export.allow_partial=true")
    ids = left["id"].to_pylist()
    lines = map(json.loads, Path("out/openai_output.jsonl").read_text().splitlines())
    assert [x["custom_id"] for x in lines] == [f"row-{i}" for i in range(30) if ids.count(i) == 2]

    os.link("out/data/part-00000-000000.parquet", "out/data/part-00000-000002.parquet")
    assert "repeated rows" in jobs.main(*PARQUET, "export.allow_partial=true", status=2)


def test_a_part_with_other_columns_is_named(jobs, rows):
    part = "out/data/part-00000-000001.parquet"
    pq.write_table(pq.read_table(part).drop_columns("noise"), part)
    assert f"the columns of {part} differ" in jobs.main(*PARQUET, status=2)
