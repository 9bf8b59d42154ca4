"""What a task takes from the machine and from the shell that submitted it."""

import os
from pathlib import Path

import pytest
import torch

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.device.choice import choose_device
from running import write_prompts

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError(TOO_OLD)

    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.parametrize("name", GPU_VARIABLES)
def test_a_task_that_was_given_a_gpu_does_not_fall_back_to_the_cpu(old_driver, monkeypatch, name):
    assert choose_device("auto").type == "cpu"
    monkeypatch.setenv(name, "1")
    for device in ("auto", "cuda"):
        with pytest.raises(BatchspecError, match=r"too old .* driver for CUDA 13\.0"):
            choose_device(device)
    assert choose_device("cpu").type == "cpu"


def test_a_gpu_that_only_the_driver_lists_counts_unless_it_is_hidden(old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(BatchspecError, match="too old"):
        choose_device("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


def test_tasks_get_nothing_of_the_allocation_that_submitted_them(jobs, monkeypatch):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for command in ("srun", "sbatch"):
        Path("bin", command).write_text("#!/bin/sh\nenv > seen\necho Submitted batch job 7\n")
        Path("bin", command).chmod(0o755)
    kept = {"SLURM_CONF": "/etc/my.conf", "SBATCH_ACCOUNT": "ours", "HF_TOKEN_PATH": "mine"}
    dropped = {"SLURM_JOB_ID": "41", "SLURM_CPU_BIND": "mask_cpu:0x1", "SLURM_MEM_PER_CPU": "1"}
    dropped |= {"SRUN_CPUS_PER_TASK": "9", "CUDA_VISIBLE_DEVICES": "3", "TRITON_CACHE_DIR": "j/41"}
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    write_prompts(count=2)
    assert "as Slurm job 7" in jobs.run("launcher=slurm", "shard.count=2")
    seen = dict(line.partition("=")[::2] for line in Path("seen").read_text().splitlines())
    assert kept.items() <= seen.items() and not dropped.keys() & seen.keys()
    assert dropped.items() <= os.environ.items()
    tasks = [path.read_bytes() for path in Path("out/logs/slurm").glob("*.pkl")]
    assert [b"engine.device=cuda" in task for task in tasks] == [True, True]


def test_a_finished_shard_needs_no_hub(jobs, monkeypatch):
    def unreachable(manifest):
        raise Incomplete("the Hub is busy or unreachable")

    write_prompts(count=2)
    jobs.run("shard.count=2", "shard.index=0")
    monkeypatch.setattr("batchspec.job.job.job_checkpoint", unreachable)
    assert "already complete" in jobs.run("shard.index=0")
    assert "unreachable" in jobs.run("shard.index=1", status=75)
