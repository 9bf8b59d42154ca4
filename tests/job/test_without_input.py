"""`input.rows`, and templates that use a row's and a sample's index."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchspec.inputs.rows import RowsSource
from batchspec.output.folder import OutputFolder
from batchspec.output.shards import Ledger
from batchspec.output.transcripts import TranscriptReader
from running import read_rows, texts
from tiny_models import make_tokenizer

TEMPLATE = "prompt.template='{{ row_index }}/{{ sample_index }}'"
JOB = ["input.rows=5", "sampling.n=2", TEMPLATE, "prompt.chat=false", "output.prompt=true"]
PAIRS = [f"<s>{row}/{sample}" for row in range(5) for sample in range(2)]


def test_shards_and_a_resume_give_each_sample_its_own_prompt(jobs):
    jobs.run(*JOB, "output.dir=whole")
    assert [row["prompt"] for row in read_rows("whole")] == PAIRS
    shard = [*JOB, "shard.count=2", "output.flush_seconds=0", "engine.max_requests=1"]
    jobs.run(*shard, "shard.index=0")
    jobs.run(*shard, "shard.index=1")
    last = max(Path("out/data").iterdir())
    assert pq.read_table(last)["sample_index"].to_pylist() == [1]
    last.unlink()
    jobs.run(*shard, "shard.index=1")
    assert texts() == texts("whole")
    assert "input.rows was 5" in jobs.run(*shard, "shard.index=1", "input.rows=6", status=2)
    jobs.main("job=report", "output.dir=out")
    jobs.main("job=export", "output.dir=out")

    folder, tokenizer = OutputFolder(Path("out")), make_tokenizer()
    transcripts = TranscriptReader(folder, folder.manifest(), tokenizer).read(10**6, None)
    assert [tokenizer.decode(t.tokens[:4]) for t in transcripts] == PAIRS

    # In a chained job, both names mean the earlier job's columns.
    jobs.run(*JOB[1:], "input.path=whole/data", "output.dir=next")
    assert [row["prompt"] for row in read_rows("next")] == sorted(PAIRS * 2)


def test_the_preview_shows_each_samples_prompt(jobs):
    shown = jobs.run(*JOB, "command=preview", "preview.rows=2")
    assert "--- row 1, sample 1: 4 tokens ---\n<s>1/1\n--- 2 rows of the input's 5;" in shown


def test_a_late_shard_of_a_huge_job_reads_only_its_own_rows():
    source, rows = RowsSource(10**12), range(10**12 - 300, 10**12)
    chunks = list(source.read(source.plan(), Ledger(rows, 1).wanted))
    read = [row for chunk in chunks for row in range(chunk.start, chunk.start + len(chunk.batch))]
    assert read[-300:] == list(rows) and len(read) < 600


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("sampling.n=1", "needs a prompt.template"),
        ("prompt.template='{{ topic }}'", "needs a prompt.template"),
        ("prompt.template='Number {row_index}'", "the prompt template is Jinja"),
        ("input.path=in.parquet", "set one of"),
        ("input.format=csv", "does not apply to input.rows"),
    ],
)
def test_what_needs_a_file_is_refused(jobs, setting, cause):
    assert cause in jobs.run("input.rows=3", setting, status=2)
