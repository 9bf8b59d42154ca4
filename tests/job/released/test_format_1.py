"""What users stored in format version 1 opens in every later release.

format_1/ was written by release 0.1.0 and is never rewritten. `finished` and `interrupted` are its
job.yaml, the second without three rows of shard 1. `head`, an EAGLE-3 head, and `glide_head` were
trained on the first.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from batchspec import Engine, Sampling
from batchspec.config.compose import compose_settings
from batchspec.config.job import job_config
from batchspec.job.pinning import resumed_config
from batchspec.output.folder import OutputFolder
from batchspec.text.options import PromptOptions
from batchspec.text.row_requests import ColumnRequestParser
from cards import card_counts
from running import read_rows
from tiny_models import END_OF_TURN, make_tokenizer

# The rest depends on the drafter and on timing, or is exact only up to rounding.
FIXED = ["id", "topic", "input_error", "row_index", "sample_index", "completion", "token_ids"]
FIXED += ["finish_reason", "error", "prompt_tokens", "completion_tokens"]


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)


def parts(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "data").iterdir()}


def test_an_interrupted_job_resumes_to_the_rows_of_the_finished_one(jobs):
    before = parts("interrupted")
    assert "--array=1" in jobs.main("job=status", "output.dir=interrupted", status=75)
    assert len(read_rows("interrupted")) == 9
    jobs.main("job=job.yaml", "output.dir=interrupted", "shard.index=1")
    assert before.items() < parts("interrupted").items()
    for ours, theirs in zip(read_rows("interrupted"), read_rows("finished"), strict=True):
        assert list(ours) == list(theirs)
        assert [ours[name] for name in FIXED] == [theirs[name] for name in FIXED]
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-3)
    assert card_counts("interrupted") == card_counts("finished")


def test_every_key_that_a_new_job_pins_has_a_value_for_an_old_job(jobs):
    jobs.main("job=job.yaml", "shard.index=0")
    new, old = (OutputFolder(Path(name)).manifest().pinned for name in ("out", "interrupted"))
    assert {key for key, value in new.items() if value is not None} <= old.keys()
    assert (old["prompt.version"], new["prompt.version"]) == (1, 2)
    assert json.loads(Path("out/manifest.json").read_text())["format_version"] == 2


def test_a_finished_job_is_complete_and_has_a_report(jobs):
    before = parts("finished")
    jobs.main("job=job.yaml", "output.dir=finished", "shard.index=0")
    jobs.main("job=status", "output.dir=finished")
    jobs.main("job=report", "output.dir=finished")
    assert "hills, low" in Path("finished/report.html").read_text()
    assert parts("finished") == before


def test_its_rows_can_be_kept_by_a_new_job(jobs):
    redo = [
        f"output.keep_from={Path.cwd()}/finished",
        "output.redo=error",
        "prompt.template=Anything",
    ]
    jobs.main("job=job.yaml", "shard.count=1", *redo)
    for new, old in zip(read_rows(), read_rows("finished"), strict=True):
        assert new["error"] is None and (new == old or old["error"])
    assert b'"kept_from": "finished"' in b"".join(parts("out").values())


def test_a_head_can_be_trained_on_it(jobs):
    training = ["drafter=glide", "train.minutes=0.001", "output.dir=new"]
    assert "from 8 rows" in jobs.main("job=train_drafter", "input.path=finished", *training)


@pytest.mark.parametrize(
    ("kind", "folder", "minutes"), [("eagle", "head", 0.1), ("glide", "glide_head", 0.6)]
)
def test_a_trained_head_is_finished_and_drafts_what_it_learned(jobs, kind, folder, minutes):
    training = [f"drafter={kind}", f"train.minutes={minutes}", f"output.dir={folder}"]
    assert "already trained" in jobs.main("job=train_drafter", "input.path=finished", *training)
    head = {"drafter": kind, "draft_model": folder, "draft_tokens": 4}
    engine = Engine("model", dtype="float32", kv_cache_tokens=1024, **head)
    sampling = Sampling(temperature=0.8, top_p=0.9, max_tokens=12, n=2, seed=7)
    done = engine.generate(["Name rivers.", "Name lakes."], sampling, system="Be brief.")
    assert sum(c.num_accepted_draft_tokens for c in done) > sum(c.num_spec_steps for c in done)


def test_a_setting_that_is_newer_than_a_job_cannot_change_it(jobs):
    job = ["job=job.yaml", "output.dir=interrupted", "shard.index=1"]
    refusal = jobs.main(*job, "sampling.skip_special_tokens=false", status=2)
    assert "sampling.skip_special_tokens was True and is now False" in refusal


def test_an_old_job_keeps_the_prompts_of_its_release(jobs):
    """The expected text is what release 0.1.0 gave for these settings."""
    template = "{{ d | tojson }} {{ d.values() | list }}<|end|>"
    config = job_config(compose_settings(["job=job.yaml"]))
    config = replace(config, prompt=PromptOptions(template=template))
    options = resumed_config(config, OutputFolder(Path("interrupted")).manifest()).prompt
    batch, tokenizer = pa.record_batch({"d": [{"q": "é"}]}), make_tokenizer()
    (request,) = ColumnRequestParser(options, Sampling(), {}, batch.schema).parse(batch, [0])
    assert request.prompt == """{"q": "\\u00e9"} ['é']<|end|>"""
    assert (
        options.encoder(tokenizer, None, None).encode([request.prompt])[0].count(END_OF_TURN) == 2
    )
