"""What users stored in format version 2 opens in every later release. See write_format_2.py."""

import io
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchspec import Engine, Sampling
from batchspec.inputs.files.spans import is_intact
from batchspec.inputs.plan import InputFile
from cards import card_counts
from running import read_rows

# These columns depend on the drafter and on timing.
VARYING = {"num_steps", "num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens"}
VARYING |= {"mean_acceptance_length", "draft_acceptance_rate", "acceptance_histogram"}
VARYING |= {"cached_tokens"}
ROUNDED = {"logprobs", "perplexity", "choice_probs", "choice_mass"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A recipe adds its folder.
    shutil.copytree(Path(__file__).with_name("format_2"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).with_name("format_1") / "model", tmp_path / "model")


def assert_same_rows(folder, expected):
    for ours, theirs in zip(read_rows(folder), expected, strict=True):
        assert list(ours) == list(theirs)
        for name in ours.keys() - VARYING:
            is_rounded = name in ROUNDED and theirs[name] is not None
            assert ours[name] == (pytest.approx(theirs[name], 1e-3) if is_rounded else theirs[name])


def resume(jobs, job):
    """Runs a stored job's second shard again, and returns what it printed."""
    rows, counts = read_rows(job), card_counts(job)
    Path(job, "data/part-00001-000000.parquet").unlink()
    jobs.main("job=status", f"output.dir={job}", "status.verify=true", status=75)
    printed = jobs.main(f"job={job}.yaml", "shard.index=1")
    assert_same_rows(job, rows)
    assert card_counts(job) == counts and "is not updated" not in printed
    return printed


def test_an_interrupted_job_of_format_2_resumes_to_the_rows_of_the_finished_one(jobs):
    assert "2 of 2 parts" in jobs.main("job=status", "output.dir=finished", "status.verify=true")
    jobs.main("job=status", "output.dir=interrupted", status=75)
    jobs.main("job=job.yaml", "output.dir=interrupted", "shard.index=1")
    assert_same_rows("interrupted", read_rows("finished"))


def test_a_recipe_resumes_with_the_noise_that_each_of_its_calls_had(jobs):
    assert "4 rows, of which 2 were rejected" in resume(jobs, "recipe")


def test_a_scoring_job_that_continues_another_over_a_grown_input_resumes(jobs):
    resume(jobs, "scored")
    assert "4 rows were kept" in jobs.main("job=status", "output.dir=scored")
    assert "| 1 | `finished` |" in Path("scored/README.md").read_text()


def test_a_job_that_learned_a_head_resumes_with_it(jobs):
    assert "drafting with the head in learned/drafter/1" in resume(jobs, "learned")


def test_a_learned_head_still_drafts_what_it_learned(tmp_path):
    head = {"drafter": "eagle", "draft_model": tmp_path / "learned/drafter/1", "draft_tokens": 2}
    engine = Engine(tmp_path / "model", dtype="float32", kv_cache_tokens=1024, **head)
    (done,) = engine.generate(["Count from 1."], Sampling(temperature=0, max_tokens=16))
    assert done.mean_acceptance_length > 2


@pytest.mark.parametrize("path", ["export", "export.parquet"])
def test_an_export_is_recognised_and_replaced(jobs, path):
    where = [f"export.path={path}", "export.format=parquet"]
    jobs.main("job=export", "output.dir=recipe", *where, "export.columns=[topic]")
    table = pq.read_table("export/data" if path == "export" else path)
    assert table.to_pydict() == {"topic": ["Seen", "Seen", "lacs", "lacs", "rien", "rien"]}


def test_a_large_input_files_record_still_verifies_its_bytes():
    """Only a Parquet file of over 1 MiB gets spans, so no stored job has any."""
    span = {"first_row": 0, "rows": 3, "offset": 4, "size": 200}
    record = {"name": "in.parquet", "size": 256, "rows": 3, "fingerprint": "", "modified": 1}
    record["spans"] = [span | {"digest": "893e07746179dc6943401290598ddb97"}]
    assert is_intact(io.BytesIO(bytes(range(256))), *InputFile.from_json(record).spans)
