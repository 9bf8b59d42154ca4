"""`input.dataset`, on local folders."""

import json
from pathlib import Path

import pytest

from running import read_rows, texts, write_prompts

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write_stream(path, count, first=0):
    Path(path).parent.mkdir(exist_ok=True)
    rows = ({"id": i, "prompt": f"row {i}"} for i in range(first, first + count))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_parquet_dataset_is_counted_and_read_as_files(jobs):
    write_prompts()
    write_prompts("corpus/test-0.parquet", count=5)
    write_prompts("corpus/test-1.parquet", count=7, first=5)
    write_prompts("corpus/train-0.parquet", count=2, first=50)
    jobs.run("output.dir=expected")
    jobs.run("input.dataset=corpus", "input.split=test")
    assert texts() == texts("expected")
    files = json.loads(Path("out/manifest.json").read_text())["input"]["files"]
    assert [file["rows"] for file in files] == [5, 7]
    printed = jobs.run("input.dataset=corpus", "input.split=dev", "output.dir=other", status=2)
    assert "one of ['train', 'test']" in printed


def test_a_stream_is_strided_over_more_shards_than_it_has_files(jobs):
    write_prompts()
    write_stream("corpus/train-0.jsonl", 5)
    write_stream("corpus/train-1.jsonl", 7, first=5)
    jobs.run("output.dir=expected")
    for index in range(3):
        jobs.run("input.dataset=corpus", "shard.count=3", f"shard.index={index}")
    assert texts() == texts("expected")
    assert "already complete" in jobs.run("input.dataset=corpus", "shard.index=2")
    write_stream("corpus/train-1.jsonl", 7, first=6)
    assert "have changed" in jobs.run("input.dataset=corpus", "shard.index=2", status=2)


def test_a_limit_ends_a_stream_early(jobs):
    write_stream("corpus/train.jsonl", 2000)
    jobs.run("input.dataset=corpus", "input.limit=3")
    assert [row["id"] for row in read_rows()] == [0, 1, 2]
    assert "already complete" in jobs.run("input.dataset=corpus", "input.limit=3")
