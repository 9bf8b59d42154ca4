"""A job whose input is another job's output."""

import json
import random
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.inputs.options import InputOptions
from batchspec.inputs.source import open_source
from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from running import read_rows, texts, write_prompts
from tiny_models import make_tokenizer

FIRST = ["drafter=none", "sampling.n=2"]
NEXT = ["drafter=none", "prompt.template='{{ completion }}{{ range(9) | random }}'"]
RELEASED = Path(__file__).with_name("released") / "format_1"


def scramble(folder):
    """Deals the rows out to three parts, as if they had finished in another order."""
    (part,) = Path(folder, "data").iterdir()
    table = pq.read_table(part)
    order = random.Random(0).sample(range(len(table)), len(table))
    for number in range(3):
        path = OutputFolder(Path(folder)).part_path(0, number)
        pq.write_table(table.take(order[number::3]), path, row_group_size=2)


@pytest.fixture
def upstreams(jobs):
    """The same rows, in order in `plain`, and sharded or scrambled in the others."""
    write_prompts(count=5)
    jobs.run(*FIRST, "output.dir=plain", "engine.max_requests=1")
    for index in (1, 0):
        jobs.run(*FIRST, "output.dir=sharded", "shard.count=2", f"shard.index={index}")
    scramble(shutil.copytree("plain", "scrambled"))


def test_the_text_does_not_depend_on_how_the_jobs_before_were_run(jobs, upstreams):
    jobs.run(*NEXT, "input.path=plain", "output.dir=expected")
    origins = [(row["input_row_index"], row["input_sample_index"]) for row in read_rows("expected")]
    assert origins == [(row, sample) for row in range(5) for sample in range(2)]
    for number, path in enumerate(["sharded", "scrambled/data", "scrambled/data/*.parquet"]):
        for index in range(2):
            job = [f"input.path={path}", f"output.dir=second{number}", "shard.count=2"]
            jobs.run(*NEXT, *job, f"shard.index={index}")
        assert texts(f"second{number}") == texts("expected")
    for second in ("expected", "second1"):
        jobs.run(*NEXT, f"input.path={second}", f"output.dir=third_{second}")
    assert texts("third_second1") == texts("third_expected")

    jobs.run(*NEXT, "input.path=scrambled", "input.limit=3", "output.dir=trial")
    assert texts("trial") == texts("expected")[:3]
    jobs.run(*NEXT, "input.path=scrambled", "output.keep_from=trial", "output.redo=error")
    assert texts() == texts("expected")

    def transcripts(name):
        folder = OutputFolder(Path(name))
        read = TranscriptReader(folder, folder.manifest(), make_tokenizer()).read(10**6, None)
        return [(t.row_index, t.sample_index, t.tokens.tolist()) for t in read]

    assert transcripts("second1") == transcripts("expected") != []


@pytest.mark.parametrize("stride", [1, 3], ids=["counted", "stream"])
def test_parts_are_numbered_by_row_and_sample_and_job_after_job(tmp_path, stride):
    rng, expected = random.Random(stride), []
    for job in ("a", "b"):
        keys = [(job, row, sample) for row in range(300) for sample in range(2)]
        expected += keys
        (tmp_path / job).mkdir()
        for shard in range(3):
            own = [k for k in keys if (k[1] % 3 if stride > 1 else k[1] // 100) == shard]
            rng.shuffle(own)
            for number in range(2):
                columns = map(list, zip(*own[number::2], strict=True))
                table = pa.table(list(columns), ["job", "row_index", "sample_index"])
                path = tmp_path / job / f"part-{shard:05d}-{number:06d}.parquet"
                pq.write_table(table, path, row_group_size=7, write_statistics=job == "a")
    source = open_source(InputOptions(path=str(tmp_path)), Path("out"), ["job"])
    plan = source.plan()
    for first, end in [(0, 1200), (0, 1), (199, 201), (550, 900), (1199, 1200)]:
        read = [
            (number, tuple(row.values()))
            for chunk in source.read(
                plan, lambda a, b, rows=(first, end): a < rows[1] and b > rows[0]
            )
            for number, row in zip(chunk.numbers, chunk.batch.to_pylist(), strict=True)
            if first <= number < end
        ]
        assert sorted(read) == list(enumerate(expected))[first:end]


def test_an_unfinished_job_is_no_input_under_any_name(jobs):
    write_prompts(count=4)
    jobs.run(*FIRST, "output.dir=runs/first", "shard.count=2", "shard.index=1")
    Path("link").symlink_to("runs/first/data")
    memory = fsspec.filesystem("memory")
    memory.put("runs/first", remote := f"memory://{Path.cwd().name}/first", recursive=True)
    paths = ["runs/first", "runs/first/data/", "runs/first/data/*.parquet", "runs/*/data/part-*"]
    paths += ["runs", "runs/**/*.parquet", "runs/first/**", "link", "link/*", remote]
    for rows in (4, 0):
        for source in [*(f"input.path={path}" for path in paths), "input.dataset=runs/first/data"]:
            printed = jobs.run(*NEXT, source, status=75)
            assert f"first, which is unfinished: it has {rows} of 8 rows" in printed
            assert not Path("out").exists()
        Path("runs/first/data/part-00001-000000.parquet").unlink(missing_ok=True)
        paths = paths[:-1]
    memory.rm(remote, recursive=True)


def test_a_partial_input_is_allowed_by_a_key_and_may_grow_afterwards(jobs):
    write_prompts(count=4)
    jobs.run(*FIRST, "output.dir=first", "shard.count=2", "shard.index=1")
    job = [*NEXT, "input.path=first", "input.allow_partial=true", "shard.count=2"]
    assert "the input is partial" in jobs.run(*job, "shard.index=0")
    jobs.run(*FIRST, "output.dir=first", "shard.index=0")
    jobs.run(*job, "shard.index=1")
    assert [row["id"] for row in read_rows()] == [2, 2, 3, 3]
    printed = jobs.run("input.allow_partial=true", "output.dir=new", status=2)
    assert "input.allow_partial applies only" in printed


def test_a_job_with_repeated_rows_is_no_input(jobs):
    write_prompts(count=2)
    jobs.run(*FIRST, "output.dir=first")
    part = Path("first/data/part-00000-000000.parquet")
    for name in ("part-00000-000001.parquet", "copy.parquet"):
        copy = shutil.copy(part, part.with_name(name))
        assert "job=status output.dir=" in jobs.run(*NEXT, "input.path=first", status=2)
        Path(copy).unlink()


def test_a_chain_that_was_planned_in_stored_order_keeps_its_row_numbers(jobs, upstreams):
    job = [*NEXT, "input.path=scrambled"]
    jobs.run(*job)
    shutil.rmtree("out/data")
    manifest = json.loads(Path("out/manifest.json").read_text())
    del manifest["input"]["version"]
    for file in manifest["input"]["files"]:
        del file["row_bounds"]
    Path("out/manifest.json").write_text(json.dumps(manifest))
    jobs.run(*job)
    stored = pq.read_table("scrambled/data")["row_index"].to_pylist()
    assert [row["input_row_index"] for row in read_rows()] == stored != sorted(stored)
    jobs.run(*job, "output.keep_from=out", "output.dir=redone")
    assert texts("redone") == texts()


@pytest.mark.parametrize("name", ["partitioned", "json.parquet", "quotes.tsv", "index.parquet"])
def test_rows_are_kept_from_an_old_plan_that_a_new_job_would_not_make(jobs, name):
    inputs = Path(__file__).parents[1] / "inputs" / "plan_1"
    old = json.loads((inputs / "expected.json").read_text())[name]
    shutil.copytree(RELEASED / "finished", "old", ignore=shutil.ignore_patterns("*.parquet"))
    manifest = json.loads(Path("old/manifest.json").read_text()) | {"input": old["plan"]}
    Path("old/manifest.json").write_text(json.dumps(manifest))
    job = ["drafter=none", "prompt.template='{{ row | length }}'", "output.keep_from=old"]
    jobs.run(*job, f"input.path={inputs / name}")
    assert [{key: row[key] for key in old["rows"][0]} for row in read_rows()] == old["rows"]
    write_prompts()
    assert "another input" in jobs.run(*job, "output.dir=other", status=2)
