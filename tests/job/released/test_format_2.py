"""What users stored in format version 2 opens in every later release. See write_format_2.py."""

import shutil
from pathlib import Path

import pytest

from running import read_rows

FIXED = ["order", "row_index", "sample_index", "completion", "reasoning", "token_ids"]
FIXED += ["finish_reason", "error", "prompt_tokens"]


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_2"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).with_name("format_1") / "model", tmp_path / "model")


def test_an_interrupted_job_of_format_2_resumes_to_the_rows_of_the_finished_one(jobs):
    assert "2 of 2 parts" in jobs.main("job=status", "output.dir=finished", "status.verify=true")
    jobs.main("job=status", "output.dir=interrupted", status=75)
    jobs.main("job=job.yaml", "output.dir=interrupted", "shard.index=1")
    for ours, theirs in zip(read_rows("interrupted"), read_rows("finished"), strict=True):
        assert list(ours) == list(theirs)
        assert [ours[name] for name in FIXED] == [theirs[name] for name in FIXED]
