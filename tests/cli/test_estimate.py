"""`command=estimate` on the tiny model. A job that its trial finishes has exact counts."""

import json
import os
import re
from functools import partial
from pathlib import Path

import pytest

from batchspec.engine.limits import Settings
from batchspec.job.estimate.trial import Trial
from running import read_rows, write_prompts


def figures(printed):
    return dict(re.findall(r"^(\S+(?: \S+)*)  +(.+)$", printed, re.MULTILINE))


def number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


def write_lines(rows, path="in.jsonl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "a step late, as on a GPU"])
def test_the_counts_are_the_jobs_own_and_nothing_is_written(jobs, monkeypatch, overlap):
    monkeypatch.setattr("batchspec.engine.runtime.Settings", partial(Settings, overlap=overlap))
    write_lines({"prompt": f"row {i}" if i % 5 else None} for i in range(20))
    job = ("input.path=in.jsonl", "sampling.n=2", "sampling.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m]")
    printed = jobs.run(*job, "command=estimate", "estimate.hours=0.5", "shard.count=2")
    assert os.listdir() == ["in.jsonl"]
    jobs.run(*job)
    rows, shown = read_rows(), figures(printed)
    cut_off = sum(row["finish_reason"] == "length" for row in rows)
    assert 0 < cut_off < 32
    assert shown["Rows"] == "40, 2 for each of 20 input rows"
    for name in ("Prompt", "Completion"):
        total = sum(row[f"{name.lower()}_tokens"] for row in rows)
        assert number(shown[f"{name} tokens"]) == pytest.approx(total, rel=0.005)
    assert shown["Cut off"] == f"{cut_off / 40:.1%}"
    assert re.match(r"20.0%, most like row \d*[05]: 'null_prompt", shown["Failed"])
    assert re.fullmatch(r"[\d.]+ \([\d.]+ to [\d.]+\) with shard.count=2", shown["GPU-hours"])
    assert shown["Shards for 0.5 h"].startswith("shard.count=1, which takes 0:0")


@pytest.fixture
def counted_time(monkeypatch):
    """Each step takes a second, and waiting for the reader takes no time."""

    def trial(*arguments):
        made = Trial(*arguments, clock=lambda: len(made._steps))
        return made

    monkeypatch.setattr("batchspec.job.estimate.trial.Trial", trial)


def test_the_time_limit_ends_a_trial_on_a_huge_job(jobs, counted_time):
    job = (
        "input.path=null",
        "input.rows=1000000",
        "prompt.template=Hi",
        "sampling.ignore_eos=true",
    )
    shown = figures(jobs.run(*job, "command=estimate", "estimate.minutes=1", "output.dir=null"))
    assert shown["Rows"] == "1,000,000"
    assert shown["Completion tokens"] == "8,000,000 (8,000,000 to 8,000,000)"
    assert shown["Cut off"] == "100.0%"


def test_long_prompts_are_not_held_back_from_a_short_trial(jobs, monkeypatch, counted_time):
    monkeypatch.setattr("batchspec.job.feeding.prefix_order._DEPTHS", (32,))
    write_lines({"prompt": f"{i:03}" * (30 if i % 2 else 1)} for i in range(200))
    job = ("input.path=in.jsonl", "sampling.max_tokens=1", "prompt.chat=false")
    printed = jobs.run(*job, "command=estimate", "estimate.minutes=0.2")
    assert number(re.search(r"([\d,]+) random", printed)[1]) < 100
    assert number(figures(printed)["Prompt tokens"]) == pytest.approx(9400, rel=0.3)


def test_a_prefix_that_neighbours_share_counts_as_cached(jobs):
    """The cache is too small to keep a document until the sample's next row that has it."""
    write_lines({"prompt": f"{i // 8:02} " * 60 + f"Question {i}"} for i in range(64))
    job = ("input.path=in.jsonl", "engine.kv_cache_tokens=256", "sampling.max_tokens=1")
    cached = figures(jobs.run(*job, "command=estimate"))["Prompt tokens"].split(", ")[1]
    assert 70 < number(cached) < 87.5


def test_a_stream_and_another_jobs_output_are_inputs_too(jobs, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_lines(({"prompt": f"row {i}"} for i in range(5)), "corpus/train.jsonl")
    assert figures(jobs.run("input.dataset=corpus", "command=estimate"))["Rows"] == "5"
    jobs.run("input.dataset=corpus", "sampling.n=2", "shard.count=2", "shard.index=0")
    chained = ("input.path=out", "output.dir=next", "command=estimate")
    assert "unfinished" in jobs.run(*chained, status=75)
    jobs.run("input.dataset=corpus", "sampling.n=2", "shard.index=1")
    assert figures(jobs.run(*chained))["Rows"] == "10"


def test_a_recipes_calls_are_counted(jobs):
    write_prompts(count=24)
    Path("recipe.py").write_text("""
from typing import TypedDict

class Result(TypedDict):
    text: str

async def turns(row, generate) -> Result | None:
    if row["id"] % 4 == 3:
        raise ValueError("no")
    for turn in range(row["id"] % 4):
        await generate(f"{row['prompt']}, turn {turn}")
    return {"text": ""}
""")
    job = ("recipe.function=recipe.py:turns", "sampling.ignore_eos=true", "command=estimate")
    shown = figures(jobs.run(*job))
    assert (shown["Calls"], shown["Completion tokens"]) == ("18", "144 (144 to 144)")
    assert shown["Cut off"] == "100.0% of calls" and shown["Failed"].startswith("25.0%")


def test_scoring_reads_tokens_and_generates_none(jobs):
    write_prompts(count=6)
    job = ("sampling.max_tokens=1024", "score.column=prompt")
    shown = figures(jobs.run(*job, "command=estimate"))
    jobs.run(*job, "command=score")
    read = sum(row["prompt_tokens"] + row["completion_tokens"] for row in read_rows())
    assert number(shown["Tokens read"]) == read and "Completion tokens" not in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("estimate.minutes=1", "estimate.minutes applies only to job=estimate"),
        ("command=estimate estimate.hours=0", "estimate.hours must be a number above 0"),
        ("command=estimate preview.rows=1", "applies only to job=preview"),
        ("command=estimate input.limit=0", "nothing to estimate"),
        ("command=estimate engine.kv_cache_tokens=16", "kv_cache_too_small"),
    ],
)
def test_a_mistake_is_named(jobs, line, message):
    write_prompts(count=2)
    assert message in jobs.run(*line.split(), status=2)
