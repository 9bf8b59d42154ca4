"""Bad rows, long rows, redoing rows, and reading the result."""

from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from running import read_rows, texts, write_prompts

TOO_LONG = "x" * 300


def write(prompts, **columns):
    pq.write_table(
        pa.table({"id": range(len(prompts)), "prompt": prompts, **columns}), "in.parquet"
    )


def chat(content, role="user"):
    return [{"role": role, "content": content}]


def test_bad_rows_become_error_rows_under_their_own_ids(jobs):
    prompts = [chat(f"row {i}") for i in range(100)]
    prompts[1], prompts[20], prompts[40] = chat(TOO_LONG), None, []
    prompts[60], prompts[80] = chat("hi", role=None), chat("x" * 2**21)
    write(prompts)
    assert "100 rows, 5 errors" in jobs.run()
    rows = read_rows()
    assert [(row["id"], row["prompt"]) for row in rows] == list(enumerate(prompts))
    failed = {r["id"]: r["error"].split(":")[0] for r in rows if r["finish_reason"] == "error"}
    assert failed == {
        1: "prompt_too_long",
        20: "null_prompt",
        40: "empty_prompt",
        60: "bad_messages",
        80: "prompt_too_long",
    }
    assert [row["id"] for row in rows if row["completion"] is None] == list(failed)


def test_a_job_whose_first_rows_nearly_all_fail_is_refused_before_it_starts(jobs):
    write([TOO_LONG] * 97 + ["fine"] * 3)
    printed = jobs.run(status=2)
    assert "97 of the first 100 rows fail" in printed and "prompt_too_long" in printed
    assert not Path("out").exists()
    assert "100 rows, 97 errors" in jobs.run("output.max_error_rate=1")


def test_failures_that_only_the_engine_sees_stop_the_job_early_too(jobs):
    write_prompts(count=5000)
    for _ in range(2):
        printed = jobs.run("engine.kv_cache_tokens=16", status=2)
        assert "kv_cache_too_small" in printed and "5,000 rows, " not in printed
    assert read_rows() == []


def test_a_bad_patch_at_the_start_does_not_stop_the_job(jobs):
    write([None] * 150 + ["fine"] * 100)
    assert "250 rows, 150 errors" in jobs.run("sampling.max_tokens=2")


def test_truncation_is_opt_in_and_recorded(jobs):
    write(["short", TOO_LONG])
    assert "use middle" in jobs.run("prompt.truncate=right", status=2)
    jobs.run("prompt.truncate=middle", "prompt.chat=false")
    counts = [(row["prompt_tokens"], row["truncated_tokens"], row["error"]) for row in read_rows()]
    assert counts == [(6, 0, None), (256 - 8, 301 - 248, None)]


def test_only_failed_and_capped_rows_are_redone_into_a_new_folder(jobs):
    write([TOO_LONG, None, *(f"row {i}" for i in range(30))])
    first = ["sampling.n=2", "sampling.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p]"]
    for index in range(2):
        jobs.run(*first, "output.dir=old", "shard.count=2", f"shard.index={index}")
    old = read_rows("old")
    assert {row["finish_reason"] for row in old} == {"stop", "length", "error"}

    new = [*first, "sampling.max_tokens=40", "sampling.seed=1", "prompt.truncate=middle"]
    jobs.run(*new, "output.dir=fresh")
    for index in range(3):
        jobs.run(*new, "output.keep_from=old", "shard.count=3", f"shard.index={index}")
    for before, fresh, after in zip(old, read_rows("fresh"), read_rows(), strict=True):
        if before["finish_reason"] == "stop":
            assert after == before | {"truncated_tokens": 0}
        else:
            assert (after["completion"], after["error"]) == (fresh["completion"], fresh["error"])
    assert read_rows("old") == old
    jobs.main("job=status", "output.dir=out")

    printed = jobs.run(*new, "output.keep_from=old", "output.redo=error", "output.dir=errors")
    assert "4 rows, 2 errors" in printed
    assert texts("errors")[4:] == texts("old")[4:]


def test_rows_are_kept_only_from_the_same_input_and_with_all_their_columns(jobs):
    write_prompts()
    jobs.run("output.dir=old", "output.token_ids=true")
    assert "token_ids of old would be lost" in jobs.run("output.keep_from=old", status=2)
    write_prompts(first=1)
    assert "another input" in jobs.run("output.keep_from=old", "output.token_ids=true", status=2)


def test_every_reader_opens_the_data_folder(jobs, tmp_path):
    duckdb, pandas, polars, datasets = map(
        pytest.importorskip, ("duckdb", "pandas", "polars", "datasets")
    )
    # The first shard has no error, no drafts and a passthrough column that is null throughout.
    write(["a", "b", None, "abababab"], note=[None, None, "x", "y"])
    jobs.run("shard.count=2", "shard.index=0", "drafter=none", "output.token_ids=true")
    jobs.run("shard.index=1", "drafter.tokens=2", "output.token_ids=true")
    assert len({pq.read_schema(part) for part in Path("out/data").iterdir()}) == 1
    loaded = datasets.load_dataset("out/data", split="train", cache_dir=tmp_path / "cache")
    for rows in (
        pyarrow.dataset.dataset("out/data").to_table().to_pylist(),
        pa.Table.from_pandas(pandas.read_parquet("out/data")).to_pylist(),
        polars.read_parquet("out/data").to_dicts(),
        pa.table(duckdb.sql("from 'out/data/*.parquet'")).to_pylist(),
        loaded.to_list(),
    ):
        assert sorted(rows, key=lambda row: row["row_index"]) == read_rows()


def test_one_bad_row_with_many_samples_or_one_small_bad_shard_does_not_stop_the_job(jobs):
    write([None, "fine"])
    assert "512 rows, 256 errors" in jobs.run("sampling.n=256", "sampling.max_tokens=1")
    write(["fine"] * 100 + [None] * 20)
    assert "20 rows, 20 errors" in jobs.run("output.dir=last", "shard.count=6", "shard.index=5")


def test_maps_views_and_nested_dictionaries_pass_through_a_job_and_its_redo(jobs):
    view = pa.string_view()
    message = pa.struct({"role": view, "content": view})
    expected = []
    for file in range(2):
        ids = [str(i) for i in range(100 * file, 100 * file + 100)]
        tags = pa.array(ids).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        table = pa.table(
            {
                "prompt": pa.array([chat(i) for i in ids], pa.large_list(message)),
                "meta": pa.array([[("k", 1)]] * 100, pa.map_(pa.string(), pa.int32())),
                "kind": pa.DictionaryArray.from_arrays([0] * 100, pa.array(["a"], view)),
                "tags": pa.ListArray.from_arrays(range(101), tags),
            }
        )
        with pa.ipc.new_file(f"{file}.arrow", table.schema) as sink:
            sink.write_table(table)
        expected += table.to_pylist()
    job = ["input.path='*.arrow'", "sampling.max_tokens=1"]
    jobs.run(*job, "output.dir=old")
    jobs.run(*job, "output.keep_from=old", "output.redo=error")
    assert [{name: row[name] for name in expected[0]} for row in read_rows()] == expected
    Path("old").rename("moved")
    assert "already complete" in jobs.run(*job, "output.keep_from=old", "output.redo=error")


def test_a_parquet_map_column_is_the_same_input_to_every_task(jobs):
    write(["a", "b"], meta=pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int32())))
    for index in range(2):
        jobs.run("shard.count=2", f"shard.index={index}")
    assert pq.read_table("out/data")["meta"].to_pylist() == [[("k", 1)]] * 2


@pytest.mark.parametrize(
    ("cells", "setting", "error"),
    [
        (["[1]", "[" * 900 + "]" * 900, "[2]"], "prompt.parse_json=true", "bad_prompt"),
        (
            pa.array([[], [([1], 1)], []], pa.map_(pa.list_(pa.int8()), pa.int8())),
            "prompt.template='a{{ prompt }}'",
            "bad_row: it gives no prompt: TypeError",
        ),
        (
            pa.array(['"{}"', '"{0:\\ud800\\ud800}"', '"{}"'], pa.json_()),
            "prompt.template='{{ prompt.format(1) }}'",
            "template_error",
        ),
    ],
    ids=["deep", "unhashable", "surrogate"],
)
def test_a_row_that_breaks_a_parser_or_the_writer_fails_alone(jobs, cells, setting, error):
    pq.write_table(pa.table({"prompt": cells}), "in.parquet")
    jobs.run(setting)
    errors = pq.read_table("out/data").sort_by("row_index")["error"].to_pylist()
    assert errors[0] is errors[2] is None and errors[1].startswith(error)


def test_a_value_that_does_not_fit_the_files_common_type_fails_alone(jobs):
    pq.write_table(pa.table({"prompt": ["a", "b"], "x": [2**53 + 1, 2]}), "1.parquet")
    pq.write_table(pa.table({"prompt": ["c"], "x": [0.5]}), "2.parquet")
    jobs.run("input.path=*.parquet")
    assert [row["x"] for row in read_rows()] == [None, 2, 0.5]
    assert [bool(row["error"]) for row in read_rows()] == [True, False, False]
