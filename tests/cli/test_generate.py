import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faults
from batchspec import Engine, Sampling
from batchspec.engine.loop import Loop
from batchspec.job import progress
from running import read_rows, texts, write_prompts

RESULT_COLUMNS = [
    *("row_index", "sample_index", "completion", "finish_reason", "error", "prompt_tokens"),
    *("completion_tokens", "num_steps", "num_spec_steps", "num_draft_tokens"),
    *("num_accepted_draft_tokens", "mean_acceptance_length", "draft_acceptance_rate"),
    "acceptance_histogram",
]


def test_a_job_writes_what_the_api_returns_beside_the_inputs_columns(jobs):
    write_prompts()
    printed = jobs.run("sampling.n=2", "sampling.seed=5", "output.token_ids=true")
    rows = read_rows()
    assert list(rows[0]) == ["id", "prompt", *RESULT_COLUMNS, "token_ids"]
    engine = Engine(jobs.model, drafter="none", dtype="float32", kv_cache_tokens=512)
    expected = engine.generate([f"row {i}" for i in range(12)], Sampling(max_tokens=8, n=2, seed=5))
    assert [(r["id"], r["sample_index"], r["completion"], r["token_ids"]) for r in rows] == [
        (c.row_index, c.sample_index, c.text, c.token_ids) for c in expected
    ]
    assert re.search(r"24 rows, 0 errors, .* tokens/s, [\d.]+ tokens per step", printed)
    assert sorted(os.listdir()) == ["in.parquet", "out"]
    (part,) = Path("out/data").iterdir()
    footer = json.loads(pq.read_metadata(part).metadata[b"batchspec"])
    assert (footer["rows"], footer["row_index"]) == (24, [0, 11])
    assert footer["gpu"] and footer["versions"]["torch"]


def test_acceptance_columns(jobs):
    write_prompts(count=1)
    fixed = ["sampling.ignore_eos=true", "sampling.max_tokens=10"]
    jobs.run(*fixed, "drafter=model", f"drafter.name={jobs.model}", "drafter.tokens=3")
    jobs.run(*fixed, "drafter=none", "output.dir=plain")
    (drafted,), (plain,) = read_rows(), read_rows("plain")
    assert [drafted[c] for c in RESULT_COLUMNS[6:]] == [10, 4, 2, 6, 6, 4.0, 1.0, [0, 0, 0, 2]]
    assert [plain[c] for c in RESULT_COLUMNS[6:]] == [10, 10, 0, 0, 0, None, None, []]
    assert drafted["completion"] == plain["completion"]


def test_clashing_input_columns_are_prefixed_until_free(jobs):
    columns = {"prompt": ["a"], "error": [1], "input_error": [2], "Completion": [3]}
    pq.write_table(pa.table(columns), "in.parquet")
    jobs.run()
    (row,) = read_rows()
    assert (row["input_input_error"], row["input_error"], row["input_Completion"]) == (1, 2, 3)
    assert row["error"] is None


def test_identical_rows_get_their_own_samples_in_any_number_of_shards(jobs):
    pq.write_table(pa.table({"prompt": ["same"] * 8}), "in.parquet")
    jobs.run("sampling.ignore_eos=true")
    for index in (0, 1):
        jobs.run(
            "sampling.ignore_eos=true", "output.dir=two", "shard.count=2", f"shard.index={index}"
        )
    assert texts("two") == texts()
    assert len({text for *_, text in texts()}) == 8


def test_the_engine_stays_full_across_files_and_parts_are_committed_on_the_way(jobs, monkeypatch):
    for file in range(20):
        write_prompts(f"in/{file:02d}.parquet", count=3, first=3 * file)
    running, step = [], Loop.step
    monkeypatch.setattr(
        Loop, "step", lambda loop: (running.append(loop.scheduler.num_running), step(loop))[1]
    )
    jobs.run("input.path=in", "output.flush_seconds=0", "sampling.max_tokens=40")
    assert [(row["id"], row["row_index"]) for row in read_rows()] == [(i, i) for i in range(60)]
    assert max(running) == 8
    assert len(os.listdir("out/data")) > 3
    assert os.listdir("out/staging") == []


def test_a_pipe_and_the_log_file_get_plain_lines(jobs, monkeypatch):
    monkeypatch.setattr(progress, "_MAX_LINE_SECONDS", 0)
    write_prompts()
    printed = jobs.run()
    for text in (printed, Path("out/logs/shard-00000.log").read_text()):
        assert re.search(r"12/12 rows, [\d,]+ tokens/s, 0 errors", text)
        assert "tokens per step" in text and "KV cache of 2048 tokens" in text
        assert "\r" not in text


def test_a_terminal_gets_a_bar(jobs):
    write_prompts()
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    assert faults.finish(faults.start(jobs.arguments(), faults.log_to, os.ttyname(terminal))) == 0
    assert re.search(r"\r100%\|.*\| 12/12", os.read(screen, 65536).decode())


def test_the_demo_takes_rows_without_a_file_in_place_of_its_prompts(jobs):
    arguments = jobs.arguments("input.rows=2", "prompt.template='Number {{ row_index }}'")
    assert "2 rows, 0 errors" in jobs.main("job=demo", *arguments[1:])


@pytest.mark.hub
def test_the_demo_shows_completions_and_accepts_drafts(tmp_path):
    model = os.environ.get("BATCHSPEC_TEST_MODEL")
    settings = ["sampling.max_tokens=24", "output.dir=out", "engine.kv_cache_tokens=4096"]
    command = [sys.executable, "-m", "batchspec", "job=demo", *settings]
    command += [f"model.name={model}"] if model else []
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "Paris" in printed.stdout
    assert "%|" not in printed.stderr  # no library draws a bar into a pipe
    assert sum(row["num_accepted_draft_tokens"] for row in read_rows(tmp_path / "out")) > 0
