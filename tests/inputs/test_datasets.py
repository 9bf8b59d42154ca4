"""`input.dataset`, on local folders and on a mock of the Hub."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from batchspec.inputs import dataset
from input_files import refusal, rows_of, write
from running import read_rows, texts, write_prompts
from servers import DROP, Hub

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


def test_a_shard_of_a_stream_gets_each_of_its_rows_over_many_bursts(jobs):
    write_stream("corpus/train.jsonl", 120)
    jobs.run("input.dataset=corpus", "sampling.max_tokens=1", "shard.count=3", "shard.index=1")
    assert [row["row_index"] for row in read_rows()] == list(range(1, 120, 3))


def test_rows_are_not_kept_from_another_stream_with_the_same_columns(jobs):
    write_stream("corpus/train.jsonl", 2)
    jobs.run("input.dataset=corpus", "output.dir=old")
    write_stream("corpus/train.jsonl", 2, first=2)  # of the same size
    assert "another input" in jobs.run("input.dataset=corpus", "output.keep_from=old", status=2)


def test_a_stream_is_strided_over_more_shards_than_it_has_files(jobs):
    write_prompts()
    write_stream("corpus/train-0.jsonl", 5)
    write_stream("corpus/train-1.jsonl", 7, first=5)
    jobs.run("output.dir=expected")
    for index in range(3):
        jobs.run("input.dataset=corpus", "shard.count=3", f"shard.index={index}")
    assert texts() == texts("expected")
    assert "already complete" in jobs.run("input.dataset=corpus", "shard.index=2")
    Path("out/stream_end.json").write_text("{")
    assert "delete it" in jobs.main("job=status", "output.dir=out", status=2)
    Path("out/stream_end.json").unlink()
    jobs.run("input.dataset=corpus", "shard.index=2")
    jobs.main("job=status", "output.dir=out")
    assert texts() == texts("expected")
    write_stream("corpus/train-1.jsonl", 7, first=6)
    assert "have changed" in jobs.run("input.dataset=corpus", "shard.index=2", status=2)


def test_a_limit_ends_a_stream_early(jobs):
    write_stream("corpus/train.jsonl", 2000)
    jobs.run("input.dataset=corpus", "input.limit=3")
    assert [row["id"] for row in read_rows()] == [0, 1, 2]
    assert "already complete" in jobs.run("input.dataset=corpus", "input.limit=3")


def test_options_for_files_are_refused():
    assert "applies to input.path" in refusal(dataset="org/corpus", delimiter=";")


CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
dataset_info:
  features:
  - {name: id, dtype: int64}
  - {name: prompt, dtype: string}
---
"""


def parquet(count, first=0):
    write_prompts("part.parquet", count, first)
    return Path("part.parquet").read_bytes()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Hub()) as hub:
        train = {"data/train-0.parquet": parquet(2), "data/train-1.parquet": parquet(3, first=2)}
        hub.commit({"README.md": CARD, "data/test-0.parquet": parquet(1, first=50), **train})
        yield hub


def task(hub, *arguments, **variables):
    """A process of its own, since the Hub's client reads its settings on import."""
    environment = {k: v for k, v in os.environ.items() if not re.match("HF_|.*_PROXY", k.upper())}
    environment |= variables
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(Path("cache").absolute())}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub.requests.clear()
    command = [sys.executable, Path(__file__).parents[1] / "support" / "hub_task.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_hub_dataset_is_resolved_once_through_429s_and_keeps_its_commit(hub):
    pinned = hub.main
    hub.busy = {part: [429, 429] for part in ("/tree/", "/api/", "train-1.parquet")}
    assert task(hub, "org/corpus") == [0, 1, 2, 3, 4]
    assert not any(hub.busy.values())
    plan = json.loads(Path("plan.json").read_text())
    assert (plan["commit"], [file["rows"] for file in plan["files"]]) == (pinned, [2, 3])

    hub.commit({"README.md": CARD, "data/train-0.parquet": parquet(9, first=100)})
    assert task(hub, "org/corpus") == [0, 1, 2, 3, 4]
    assert set(hub.requests) == {
        f"/datasets/org/corpus/resolve/{pinned}/data/train-{i}.parquet" for i in (0, 1)
    }

    hub.busy = {"train-1.parquet": [503] * 99}
    assert task(hub, "org/corpus").startswith("Incomplete: cannot read org/corpus/data/train-1")
    hub.close()
    assert task(hub, "org/corpus").startswith("Incomplete")

    assert "HF_HUB_OFFLINE" in task(hub, "org/corpus", HF_HUB_OFFLINE="1")
    for name, content in hub.commits[pinned].items():
        write(f"cache/hub/datasets--org--corpus/snapshots/{pinned}/{name}", content)
    assert task(hub, "org/corpus", HF_HUB_OFFLINE="1") == [0, 1, 2, 3, 4]


def test_a_hub_dataset_without_parquet_is_streamed_at_the_given_revision(hub):
    revision = hub.commit({"train.jsonl": b'{"id": 7, "prompt": "a"}\n'})
    hub.commit({"train.jsonl": b'{"id": 8, "prompt": "b"}\n'})
    assert task(hub, "org/corpus", revision) == [7]
    assert task(hub, "org/corpus", revision, HF_HUB_OFFLINE="1").startswith("BatchspecError")


def test_a_dropped_connection_does_not_pass_for_a_missing_dataset(hub):
    hub.busy = {"README.md": [DROP] * 12}
    assert task(hub, "org/corpus") == [0, 1, 2, 3, 4]


def test_a_stream_goes_on_where_a_fault_stopped_it(tmp_path, monkeypatch):
    write_stream(tmp_path / "corpus/train.jsonl", 1000)
    tables, faults = dataset._tables, [3, 0, 2]

    def failing(builder, split):
        for index, table in enumerate(tables(builder, split)):
            if faults and index == faults[-1]:
                raise ConnectionResetError(faults.pop())
            yield table

    monkeypatch.setattr(dataset, "_tables", failing)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert [row["id"] for row in rows_of(dataset=str(tmp_path / "corpus"))] == [*range(1000)]
    assert not faults


def test_a_dataset_that_the_hub_lacks_is_refused(hub):
    assert task(hub, "org/other").startswith("BatchspecError: cannot read input.dataset=org/other")


def test_a_csv_stream_keeps_its_cells_as_text(jobs):
    Path("corpus").mkdir()
    Path("corpus/train.csv").write_text("prompt,note\n007,NA\n1.50,x\n")
    jobs.run("input.dataset=corpus")
    assert [(row["prompt"], row["note"]) for row in read_rows()] == [("007", "NA"), ("1.50", "x")]


def test_a_later_commit_continues_a_plan_by_the_content_of_its_files(hub):
    task(hub, "org/corpus")
    Path("plan.json").rename("earlier.json")
    files = dict(hub.commits[hub.main])
    # An upload may renumber the files.
    files["data/train-2.parquet"] = files["data/train-0.parquet"]
    hub.commit(files | {"data/train-0.parquet": parquet(2, first=7)})
    assert task(hub, "org/corpus") == [0, 1, 2, 3, 4, 7, 8]
    hub.commit(files | {"data/train-1.parquet": parquet(3, first=3)})
    assert "the content of train-1.parquet differs" in task(hub, "org/corpus")
