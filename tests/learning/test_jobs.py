"""`drafter=learn` in whole jobs, whose text must be that of `drafter=none`."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import faults
import hurried
import ranks
from batchspec import BatchspecError, Engine
from batchspec.__main__ import main
from batchspec.engine.loop import Loop
from batchspec.engine.parallel.team import Team
from batchspec.learning.rule import Decision, Rule
from batchspec.training.fit import Updater
from batchspec.training.teacher import TargetStates
from reports import report
from running import Jobs, read_rows, texts, write_prompts
from tiny_models import save_model

JOB = ["sampling.temperature=0.05", "sampling.max_tokens=16", "sampling.ignore_eos=true"]
JOB += ["engine.max_requests=16", "engine.kv_cache_tokens=1024", "output.flush_seconds=0.2"]
LEARN = [*JOB, "drafter=learn"]
HEAD = Path("out/drafter/1")
ROWS = 192


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model whose next token depends mostly on its last, and its text without a drafter."""
    folder = tmp_path_factory.mktemp("plain")
    model = save_model(folder / "model", num_hidden_layers=4, initializer_range=0.04)
    write_prompts(folder / "in.parquet", count=ROWS)
    places = [f"input.path={folder}/in.parquet", f"output.dir={folder}/out"]
    assert main(Jobs(model, None).arguments(*JOB, "drafter=none", *places)) == 0
    return model, texts(folder / "out")


@pytest.fixture
def expected(jobs, plain):
    jobs.model = plain[0]
    write_prompts(count=ROWS)
    return plain[1]


@pytest.fixture
def drafters(monkeypatch):
    """The class of the drafter of each cache that is built after a task's first."""
    built, rebuild = [], Loop.rebuild

    def recording(loop, drafter, *length):
        rebuild(loop, drafter, *length)
        built.append(type(drafter).__name__)

    monkeypatch.setattr(Loop, "rebuild", recording)
    return built


def test_a_job_learns_through_a_kill_and_its_other_shard_takes_the_head(
    jobs, expected, monkeypatch, drafters
):
    shard = ["shard.count=2", "shard.index=0"]
    killed = faults.start(jobs.arguments(*LEARN, *shard), hurried.killed_in_training)
    assert faults.finish(killed) == -signal.SIGKILL
    assert os.listdir(HEAD) == ["claim.json"]

    hurried.hurry(monkeypatch.setattr, updates=40, after_tokens=400)
    printed = jobs.run(*LEARN, *shard)
    assert "the head is saved in out/drafter/2" in printed
    assert drafters == ["SuffixDrafter", "CombinedDrafter"]
    printed = jobs.run(*LEARN, "shard.index=1")
    assert "drafting with the head in out/drafter/2" in printed
    assert drafters[2:] == ["CombinedDrafter"] and sorted(os.listdir("out/drafter")) == ["1", "2"]
    assert texts() == expected
    page = report(jobs)
    assert "while training" in page["throughput"] and "while training" in page["learning"]

    # The saved head is an ordinary one, and has learned something.
    use = ["drafter=eagle", "drafter.name=out/drafter/2", "drafter.tokens=2", "input.limit=16"]
    jobs.run(*JOB, *use, "output.dir=again")
    assert 16 * 16 / sum(row["num_steps"] for row in read_rows("again")) > 1.2


def test_a_model_on_two_ranks_learns_and_a_rank_that_dies_in_training_loses_no_row(
    jobs, expected, monkeypatch, drafters
):
    ranks.start_quickly(monkeypatch.setattr)
    hurried.hurry(monkeypatch.setattr, updates=40, after_tokens=400)
    split, joint_pass = [*LEARN, "engine.gpus=2", "input.limit=128"], Team.joint_pass

    def killing(team, lengths):
        team._followers[0].process.kill()
        return joint_pass(team, lengths)

    with monkeypatch.context() as patch:
        patch.setattr(Team, "joint_pass", killing)
        printed = jobs.run(*split, status=75)
    assert "rank 1 ended with SIGKILL" in printed and read_rows()
    faults.wait_for(lambda: not ranks.has_nccl_watchdog(), seconds=30)

    assert "the head is saved" in jobs.run(*split)
    assert drafters == ["SuffixDrafter", "SuffixDrafter", "CombinedDrafter"]
    assert texts() == expected[:128]
    (head,) = (path.parent for path in Path("out/drafter").glob("*/model.safetensors"))
    use = ["drafter=eagle", f"drafter.name={head}", "drafter.tokens=2", "input.limit=16"]
    jobs.run(*JOB, *use, "output.dir=again")
    assert 16 * 16 / sum(row["num_steps"] for row in read_rows("again")) > 1.2


def test_a_failure_in_training_that_ends_the_ranks_is_not_repeated(jobs, expected, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    ranks.start_quickly(monkeypatch.setattr)
    hurried.hurry(monkeypatch.setattr)
    monkeypatch.setattr(TargetStates, "_run", fail)
    split = [*LEARN, "engine.gpus=2", "input.limit=48"]
    assert "back on suffix lookup" not in jobs.run(*split, status=75)
    assert "not training, since that failed in out/drafter/1" in jobs.run(*split)
    assert texts() == expected[:48]


def test_a_short_job_trains_nothing(jobs, expected, monkeypatch, drafters):
    monkeypatch.setattr("batchspec.learning.learner._REVIEW_SECONDS", 0)
    printed = jobs.run(*LEARN, "input.limit=48")
    assert "drafter=learn: not training, since" in printed
    assert not drafters and not Path("out/drafter").exists()
    assert texts() == expected[:48]


def test_a_damaged_head_is_passed_over_and_an_idle_one_dropped(
    jobs, expected, monkeypatch, drafters
):
    hurried.hurry(monkeypatch.setattr)
    jobs.run(*LEARN, "input.limit=96", "shard.count=2", "shard.index=0")
    shutil.copytree(HEAD, "out/drafter/2")
    weights = bytearray((HEAD / "model.safetensors").read_bytes())
    weights[-100] ^= 1
    (HEAD / "model.safetensors").write_bytes(weights)
    monkeypatch.setattr("batchspec.learning.learner._FEWEST_STEPS", 8)
    monkeypatch.setattr(Rule, "drop", lambda *_: Decision(True, "a test drops it", ""))
    printed = jobs.run(*LEARN, "input.limit=96", "shard.index=1")
    assert "out/drafter/1 is not used: its model.safetensors is damaged" in printed
    assert "drafting with the head in out/drafter/2" in printed
    assert drafters[2:] == ["CombinedDrafter", "SuffixDrafter"]
    assert texts() == expected[:96]


@pytest.mark.parametrize("where", ["training", "rebuilding"])
def test_running_out_of_memory_gives_the_cache_back(jobs, expected, monkeypatch, where):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    def first_fails(loop, drafter, min_length=0):
        return fail() if min_length else rebuild(loop, drafter)

    rebuild = Loop.rebuild
    hurried.hurry(monkeypatch.setattr)
    if where == "training":
        monkeypatch.setattr(Updater, "update", fail)
    else:
        monkeypatch.setattr(Loop, "rebuild", first_fails)
    printed = jobs.run(*LEARN, "input.limit=32")
    assert "failed: out of memory" in printed and "back on suffix lookup" in printed
    assert texts() == expected[:32]
    assert json.loads((HEAD / "claim.json").read_text())["renewed"] == 0


def test_a_recipe_learns_from_its_calls(jobs, expected, monkeypatch, drafters):
    Path("r.py").write_text(
        "from dataclasses import dataclass\n"
        "@dataclass\nclass Reply:\n    reply: str\n"
        "async def run(row, generate) -> Reply:\n"
        "    first = await generate(row['prompt'])\n"
        "    return Reply((await generate(first.text + '?')).text)\n"
    )
    recipe = [*JOB, "recipe.function=r.py:run", "input.limit=24"]
    jobs.run(*recipe, "drafter=none", "output.dir=plain")
    hurried.hurry(monkeypatch.setattr)
    jobs.run(*recipe, "drafter=learn")
    assert drafters == ["SuffixDrafter", "CombinedDrafter"]
    ours, theirs = ([row["reply"] for row in read_rows(out)] for out in ("out", "plain"))
    assert ours == theirs and all(ours)


def test_what_cannot_learn_is_refused(jobs, tiny):
    write_prompts()
    assert "takes no drafter.tokens" in jobs.run("drafter=learn", "drafter.tokens=3", status=2)
    with pytest.raises(BatchspecError, match="drafter=learn needs a job"):
        Engine(tiny, drafter="learn")
