"""An input that has gained files continues an earlier job, and only its new rows are generated."""

import json
import random
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faults
from batchspec.output.shards import GENERATION_COST, KeptRows, Shard
from running import read_rows, texts, write_prompts

JOB = ["drafter=none", "sampling.max_tokens=3", "input.path=in"]
NEXT = ["drafter=none", "sampling.max_tokens=3", "prompt.template='{{ completion }}.'"]


def keep(folder):
    return [f"output.keep_from={folder}", "output.redo=[]"]


def ids(out="out"):
    return [row["id"] for row in read_rows(out)]


def write_lines(name, *rows):
    Path("in").mkdir(exist_ok=True)
    Path("in", name).write_text("".join(json.dumps({"prompt": "p"} | row) + "\n" for row in rows))


@pytest.fixture
def old(jobs):
    """A finished job over six rows, whose input has since gained four that sort among them."""
    write_prompts("in/b.parquet", 3)
    write_prompts("in/d.parquet", 3, first=3)
    jobs.run(*JOB, "output.dir=old")
    write_prompts("in/a.parquet", 2, first=6)
    write_prompts("in/c.parquet", 2, first=8)
    return read_rows("old")


def test_the_refusal_says_how_to_continue_and_every_shard_gets_new_rows(jobs, old):
    refusal = jobs.run(*JOB, "output.dir=old", status=2)
    assert "a.parquet is new" in refusal
    advice = shlex.split(refusal.partition("output.dir, with ")[2].partition(" to keep")[0])
    for index in (1, 0):
        printed = jobs.run(*JOB, *advice, "shard.count=2", f"shard.index={index}")
        assert f"shard {index} of 2: 2 rows, 0 errors" in printed
    assert read_rows()[:6] == old == read_rows("old")
    write_prompts(count=10)
    jobs.run(*JOB, "input.path=in.parquet", "output.dir=fresh")
    assert (ids(), texts()) == (ids("fresh"), texts("fresh"))
    printed = jobs.main("job=status", "output.dir=out")
    assert "6 rows were kept from an earlier job, and 4 generated" in printed
    assert "may differ | 6 |" in Path("out/README.md").read_text()


def test_the_order_holds_through_a_redo_renames_and_more_growth(jobs, old):
    jobs.run(*JOB, *keep("old"))
    jobs.run(*JOB, "output.keep_from=out", "output.redo=length", "output.dir=redone")
    assert (ids("redone"), texts("redone")) == (list(range(10)), texts())
    Path("in/b.parquet").rename("in/z.parquet")
    write_prompts("in/b.parquet", 1, first=10)
    shutil.copy("in/d.parquet", "in/copy.parquet")
    assert "4 rows, 0 errors" in jobs.run(*JOB, *keep("out"), "output.dir=third")
    assert ids("third") == [*range(11), 3, 4, 5]
    assert read_rows("third")[:10] == read_rows()


def test_an_old_file_that_changed_or_left_is_refused(jobs, old):
    write_prompts("in/d.parquet", 4, first=3)
    assert "the content of d.parquet differs" in jobs.run(*JOB, *keep("old"), status=2)
    assert "keep_from" not in jobs.run(*JOB, "output.dir=old", status=2)
    Path("in/d.parquet").unlink()
    assert "its file d.parquet is gone" in jobs.run(*JOB, *keep("old"), status=2)
    assert not Path("out").exists()


def test_a_kill_while_copying_or_generating_loses_and_repeats_nothing(jobs, old):
    job = [*JOB, *keep("old"), "output.flush_seconds=0", "engine.max_requests=1"]
    jobs.run(*job, "output.dir=expected")
    done = set()
    for moment in (20, 30, 48):
        shutil.rmtree("out", ignore_errors=True)
        assert faults.finish(faults.start(jobs.arguments(*job), faults.kill_at, moment)) == -9
        done.add(len(texts()))
        jobs.run(*job)
        assert texts() == texts("expected")
    assert done == {0, 6, 7}


@pytest.mark.parametrize("redo", ["[]", "[error,length,rejected]"], ids=["missing", "redone"])
def test_old_rows_that_must_be_generated_are_shared_out_like_new_ones(jobs, old, redo):
    if redo == "[]":
        shutil.rmtree("old/data")
    job = [*JOB, "output.keep_from=old", f"output.redo={redo}", "shard.count=2"]
    for index in range(2):
        printed = jobs.run(*job, f"shard.index={index}")
        assert f"shard {index} of 2: 5 rows, 0 errors" in printed
    assert texts()[:6] == [(row["row_index"], 0, row["completion"]) for row in old]


def test_weighted_shards_tile_the_rows_with_equal_work():
    rng = random.Random(0)
    for _ in range(200):
        total, count = rng.choice([0, 1, 7, 1000, 10**12]), rng.randint(1, 20)
        kept = KeptRows(rng.randint(0, total + 3), rng.choice([1, 2, 500, GENERATION_COST]))
        shares = [Shard(index, count).rows(total + 5, total, kept) for index in range(count)]
        assert [s.start for s in shares] + [total] == [0] + [s.stop for s in shares]
        works = [kept.work_before(s.stop) - kept.work_before(s.start) for s in shares]
        assert max(works) - min(works) <= 2 * GENERATION_COST


def test_new_json_files_may_add_columns_and_widen_types(jobs):
    before = {"n": 1, "mixed": 1, "late": None, "lists": [], "meta": {"a": 1}, "text": "7"}
    after = {"n": 0.5, "mixed": "x", "late": [1], "lists": [[1]], "meta": {"b": True}, "text": 8}
    write_lines("b.jsonl", before)
    jobs.run(*JOB, "output.dir=old")
    write_lines("a.jsonl", after | {"extra": "new"})
    assert "1 rows, 0 errors" in jobs.run(*JOB, *keep("old"))
    Path("in/a.jsonl").rename("in/c.jsonl")
    jobs.run(*JOB, "output.dir=fresh")
    assert read_rows() == read_rows("fresh")


def test_a_new_partition_may_add_a_column_but_not_spoil_an_old_value(jobs):
    for day, columns in [(2, {"n": [2**60 + 1]}), (1, {"n": [1], "extra": ["new"]})]:
        Path(f"in/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"prompt": ["p"]} | columns), f"in/day={day}/0.parquet")
        jobs.run(*JOB, *(["output.dir=old"] if day == 2 else keep("old")))
    found = [(row["day"], row["n"], row["extra"]) for row in read_rows()]
    assert found == [(2, 2**60 + 1, None), (1, 1, "new")]
    pq.write_table(pa.table({"prompt": ["p"], "n": [0.5]}), "in/day=1/1.parquet")
    printed = jobs.run(*JOB, *keep("out"), "output.dir=third", status=2)
    assert "change the type of n" in printed and "delete" not in printed


def test_a_dataset_folder_grows_too(jobs):
    write_prompts("corpus/train-1.parquet", 2)
    jobs.run(*JOB[:2], "input.dataset=corpus", "output.dir=old")
    write_prompts("corpus/train-0.parquet", 1, first=2)
    assert "1 rows, 0 errors" in jobs.run(*JOB[:2], "input.dataset=corpus", *keep("old"))
    assert ids() == [0, 1, 2]


def test_a_count_of_rows_grows_too(jobs):
    job = [*JOB[:2], "input.path=null", "prompt.template='{{ row_index }}'"]
    jobs.run(*job, "input.rows=2", "output.dir=old")
    assert "another input" in jobs.run(*job, "input.rows=1", *keep("old"), status=2)
    assert "1 rows, 0 errors" in jobs.run(*job, "input.rows=3", *keep("old"))
    assert texts()[:-1] == texts("old")


def test_a_job_of_format_1_continues(jobs):
    shutil.copytree(Path(__file__).with_name("released") / "format_1", ".", dirs_exist_ok=True)
    Path("in").mkdir()
    shutil.move("prompts.csv", "in")
    Path("in/a.csv").write_text("id,topic\n100,seas\n")
    job = ["job=job.yaml", "input.path=in", "shard.count=1"]
    assert "2 rows, 0 errors" in jobs.main(*job, *keep("finished"))
    assert read_rows()[:-2] == read_rows("finished")
    assert [(row["row_index"], row["topic"]) for row in read_rows()[-2:]] == [(6, "seas")] * 2


def test_a_chain_continues_after_the_job_upstream_has(jobs, old):
    jobs.run(*NEXT, "input.path=old", "output.dir=second")
    jobs.run(*JOB, *keep("old"), "output.dir=grown")
    jobs.run(*NEXT, "input.path=grown", "output.dir=fresh")
    for index in range(2):
        shard = ["shard.count=2", f"shard.index={index}"]
        assert "2 rows, 0 errors" in jobs.run(*NEXT, "input.path=grown", *keep("second"), *shard)
    assert texts() == texts("fresh")
    assert read_rows()[:6] == read_rows("second")

    # Upstream, one row is generated again and gets another text. So its result here is stale.
    (part,) = Path("old/data").iterdir()
    table = pq.read_table(part)
    pq.write_table(table.filter(pa.array([i != 4 for i in table["id"].to_pylist()])), part)
    jobs.run(*JOB, *keep("old"), "sampling.seed=1", "output.dir=redone")
    printed = jobs.run(*NEXT, "input.path=redone", *keep("second"), "output.dir=mixed")
    assert "1 rows of second are generated again" in printed and "5 rows, 0 errors" in printed
    assert [row["input_completion"] for row in read_rows("mixed")] == [
        text for *_, text in texts("redone")
    ]

    jobs.run(*JOB, "output.dir=unrelated")
    other = ["input.path=unrelated", *keep("second"), "output.dir=refused"]
    assert "another input" in jobs.run(*NEXT, *other, status=2)


def test_a_job_over_a_partial_input_continues_with_the_later_parts(jobs):
    write_prompts("in/a.parquet", 4)
    first = [*JOB, "output.dir=first", "shard.count=2"]
    jobs.run(*first, "shard.index=1")
    jobs.run(*NEXT, "input.path=first", "input.allow_partial=true", "output.dir=early")
    jobs.run(*first, "shard.index=0")
    assert "2 rows, 0 errors" in jobs.run(*NEXT, "input.path=first", *keep("early"))
    assert ids() == [2, 3, 0, 1]
    jobs.run(*NEXT, "input.path=first", "output.keep_from=out", "output.dir=redone")
    assert (ids("redone"), texts("redone")) == (ids(), texts())
