"""Ranks in processes of their own: over gloo on a CPU, and over NCCL on one shared GPU."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import faults
import ranks
from batchspec import BatchspecError, Engine, Sampling
from batchspec.config.job import LocalLauncher
from batchspec.core.errors import Incomplete
from batchspec.engine.parallel import team
from batchspec.job.launch.local import _environments
from hybrids import make_hybrid, make_mtp, save_hybrid
from reference_heads import LAYOUTS
from running import read_rows, texts, write_prompts
from tiny_models import DEVICE, make_model, save_model

DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
PROMPTS = [f"A prompt that shares its first pages, and then number {i}" for i in range(4)]
FREE = Sampling(temperature=0.7, max_tokens=70, ignore_eos=True)
EACH = [FREE, FREE, replace(FREE, stop="e", min_tokens=30), Sampling(regex="[a-c]{60}")]


@pytest.fixture(autouse=True)
def quick_followers(monkeypatch):
    ranks.start_quickly(monkeypatch.setattr)


def ids(engine, each=EACH):
    return [completion.token_ids for completion in engine.generate(PROMPTS, each)]


@pytest.mark.parametrize("kind", ["dense", "sliding experts", "hybrid"])
def test_two_ranks_give_the_tokens_of_one(tmp_path, kind):
    folder, small = tmp_path / "model", {"dtype": DTYPE, "kv_cache_tokens": 256}
    drafter, each = {"drafter": "model", "draft_model": folder, "draft_tokens": 3}, EACH
    if kind == "dense":  # Trees are exact only up to rounding, so they run in float32.
        save_model(folder)
        small["dtype"], drafter = "float32", drafter | {"draft_top_k": 2}
    elif kind == "hybrid":
        save_hybrid(folder, model := make_hybrid(), make_mtp(model))
        # The first two requests start together and outgrow the cache, in either dtype.
        each = [replace(FREE, max_tokens=170)] * 2 + EACH[2:]
        small["kv_cache_tokens"], drafter = 384, {}
    else:
        save_model(folder, "mixtral", num_local_experts=4, sliding_window=90)
    expected = ids(Engine(folder, drafter="none", **small | {"kv_cache_tokens": 1024}), each)
    with Engine(folder, gpus=2, **small, **drafter) as engine:
        assert ids(engine, each) == expected
        assert engine._runtime.loop.scheduler.preemptions
        (process,) = ranks.followers(engine)
    assert not process.is_running()


def test_a_drafter_that_reads_the_targets_kv_and_a_change_of_drafter(tmp_path):
    model = make_model(num_hidden_layers=8)
    folder = save_hybrid(tmp_path / "model", model)
    LAYOUTS["glide"](tmp_path / "one", model), LAYOUTS["glide-2-layers"](tmp_path / "two", model)
    settings = {"dtype": DTYPE, "kv_cache_tokens": 512, "drafter": "glide", "draft_tokens": 2}
    sampling = Sampling(temperature=3, max_tokens=12)  # So hot that a random head is often right.

    def run(engine):
        done = engine.generate(PROMPTS, sampling)
        return [c.token_ids for c in done], [c.acceptance_histogram for c in done]

    expected = run(Engine(folder, draft_model=tmp_path / "one", **settings))
    assert any(len(histogram) > 1 for histogram in expected[1])
    with Engine(folder, gpus=2, draft_model=tmp_path / "one", **settings) as engine:
        assert run(engine) == expected
        with pytest.raises(BatchspecError, match="reads KV heads that lie on other GPUs"):
            engine.enable_speculation("glide", draft_model=tmp_path / "two")
        with pytest.raises(BatchspecError, match="close any other engine"):
            Engine(folder, gpus=2)
        engine.enable_speculation("suffix", draft_tokens=2)
        assert run(engine)[0] == expected[0]


def test_a_rank_that_hangs_while_it_starts_ends_the_others(tiny, monkeypatch):
    def stopped(*channels):
        os.kill((process := start(*channels)).pid, signal.SIGSTOP)
        return process

    start = team.start_process
    monkeypatch.setattr(team, "start_process", stopped)
    monkeypatch.setattr(team, "_START_UP_SECONDS", 1)
    with pytest.raises(Incomplete, match="starting up took more than"):
        Engine(tiny, gpus=2, dtype=DTYPE, drafter="none")


JOB = (f"model.dtype={DTYPE}", "sampling.max_tokens=30", "engine.max_requests=2", "drafter=none")


def test_a_job_survives_the_death_or_hang_of_each_rank_and_resumes_with_any_count(jobs):
    write_prompts(count=10)
    jobs.run(*JOB, "output.dir=whole")
    arguments = jobs.arguments(*JOB, "engine.gpus=2")
    done = 0
    for rank, number in [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, None), (0, signal.SIGKILL)]:
        status = faults.finish(faults.start(arguments, ranks.signal_rank, rank, number, 35))
        follower = int(Path("follower").read_text())
        faults.wait_for(lambda pid=follower: ranks.has_ended(pid), seconds=30)
        if (rank, number) != (0, signal.SIGKILL):  # Rank 0 commits the rows that had finished.
            assert status == 75 and len(read_rows()) > done
        done = len(read_rows())
    log = Path("out/logs/shard-00000.log").read_text()
    assert "rank 1 ended with SIGKILL" in log and "a rank hung" in log
    jobs.run(*JOB)
    assert texts() == texts("whole")


def test_the_real_command_ends_its_workers_and_listens_only_on_loopback(jobs):
    write_prompts(count=3)
    jobs.run(*JOB, "output.dir=whole")
    leader = faults.start(jobs.arguments(*JOB, "engine.gpus=2"), ranks.pause_once)
    faults.wait_for(Path("paused").exists)
    (follower,) = psutil.Process(leader.pid).children()
    assert "batchspec.engine.parallel.follower" in follower.cmdline()
    sockets = [s for p in (psutil.Process(leader.pid), follower) for s in p.net_connections()]
    assert sockets and {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::1"}
    follower.terminate()  # Slurm signals every process, and only rank 0 decides.
    os.remove("paused")
    assert faults.finish(leader) == 0 and ranks.has_ended(follower.pid)
    assert texts() == texts("whole")


def test_the_local_launcher_gives_each_shard_its_group_of_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    groups = [
        env["CUDA_VISIBLE_DEVICES"] for env in _environments(LocalLauncher(devices="auto"), 2)
    ]
    assert groups == ["4,5", "6,7"]
    with pytest.raises(BatchspecError, match="do not form groups of"):
        list(_environments(LocalLauncher(devices="auto"), 3))
