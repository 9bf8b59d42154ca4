"""The sbatch script and `launcher=slurm`, on a real cluster: see scripts/local-slurm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from faults import wait_for
from running import texts, write_prompts

SCRIPT = Path(__file__).parents[2] / "jobs" / "array.sbatch"
# This job is long enough for a test to interrupt it.
JOB = ["sampling.max_tokens=60", "sampling.ignore_eos=true", "drafter=none", "engine.device=cpu"]
# These settings are for the runs that no test interrupts.
AT_ONCE = ["engine.max_requests=200", "engine.kv_cache_tokens=32768"]

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(
        not (os.environ.get("BATCHSPEC_TEST_SLURM") and shutil.which("sbatch")),
        reason="no Slurm cluster for tests: start one with scripts/local-slurm, then set "
        "SLURM_CONF and BATCHSPEC_TEST_SLURM=1",
    ),
]


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def submitted(jobs, monkeypatch):
    """The ids of the test's jobs, which are cancelled afterwards."""
    monkeypatch.setenv("PYTHON", sys.executable)
    write_prompts(count=200)
    jobs.run(*JOB, *AT_ONCE, "output.dir=expected")
    ids = []
    yield ids
    for job in ids:
        subprocess.run(["scancel", job], capture_output=True)


def sbatch(jobs, submitted, array, *overrides):
    options = ["--parsable", f"--array={array}", "--gres=none", "--cpus-per-task=1"]
    submitted.append(slurm("sbatch", *options, SCRIPT, *jobs.arguments(*JOB, *overrides)))
    return submitted[-1]


def finished(job):
    """Each task's (state, exit code, restarts), once none is left in the queue."""
    wait_for(lambda: not slurm("squeue", "--noheader", "-j", job), 300, pause=0.5)
    records = slurm("scontrol", "--oneliner", "show", "job", job).splitlines()
    fields = ("JobState", "ExitCode", "Restarts")
    return sorted(
        tuple(re.search(rf"\b{f}=(\S+)", record)[1] for f in fields) for record in records
    )


def generating(shard):
    wait_for(lambda: list(Path().glob(f"out/data/part-0000{shard}-*")))


def test_the_script_requeues_after_a_warning_and_a_resubmission_keeps_the_count(jobs, submitted):
    job = sbatch(jobs, submitted, "0-1", "output.flush_seconds=0.1")
    generating(1)
    slurm("scancel", "--batch", "--signal=USR1", f"{job}_1")
    assert finished(job) == [("COMPLETED", "0:0", "0"), ("COMPLETED", "0:0", "1")]
    assert "stopped by SIGUSR1" in Path(f"batchspec-{job}_1.log").read_text()
    assert texts() == texts("expected")

    next(Path("out/data").glob("part-00001-*")).unlink()
    assert finished(sbatch(jobs, submitted, "1")) == [("COMPLETED", "0:0", "0")]
    assert texts() == texts("expected")

    assert finished(sbatch(jobs, submitted, "1", "output.dir=new")) == [("FAILED", "2:0", "0")]
    assert not Path("new").exists()


def test_the_launcher_submits_only_unfinished_shards_and_requeues(jobs, submitted):
    pytest.importorskip("submitit")
    jobs.run(*JOB, *AT_ONCE, "shard.count=3", "shard.index=1")
    launch = [
        *JOB,
        "launcher=slurm",
        "launcher.gpus=0",
        "launcher.cpus=1",
        "output.flush_seconds=0.1",
    ]
    assert "sbatch refused" in jobs.run(*launch, "launcher.partition=nowhere", status=2)
    printed = jobs.run(*launch, "launcher.options={comment:tested}")
    submitted.append(job := re.search(r"submitted shards 0,2 as Slurm job (\d+)", printed)[1])
    generating(2)
    slurm("scancel", "--signal=USR2", f"{job}_1")
    assert finished(job) == [("COMPLETED", "0:0", "0"), ("COMPLETED", "0:0", "1")]
    assert "Comment=tested" in slurm("scontrol", "show", "job", job)
    assert "stopped by SIGUSR2" in Path("out/logs/shard-00002.log").read_text()
    assert texts() == texts("expected")
    assert "already complete" in jobs.run(*launch)
