"""`launcher=slurm`: submit the unfinished shards as an array, through submitit."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from batchspec.config.job import JobConfig, SlurmLauncher
from batchspec.core.errors import EXIT_INCOMPLETE, BatchspecError
from batchspec.job.interrupts import on_signal
from batchspec.job.launch.environment import spans
from batchspec.job.launch.plan import prepare_launch

_ARRAY_TASKS = 1000  # Slurm's default MaxArraySize admits no more
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
# These variables describe the submitter's own allocation, and srun would take many as options.
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_")
# These say how to reach the cluster, and hold for any job.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
_SCRATCH_VARIABLES = ("TMPDIR", "TRITON_CACHE_DIR")


def launch_slurm(config: JobConfig, settings: Mapping[str, Any], launcher: SlurmLauncher) -> None:
    try:
        import submitit
    except ImportError:
        raise BatchspecError(
            "launcher=slurm needs submitit, which the extra `all` brings"
        ) from None
    if submitit.SlurmExecutor.affinity() < 0:
        raise BatchspecError("launcher=slurm needs Slurm's commands, and srun is not on the PATH")
    on_gpu = launcher.gpus > 0 and config.engine.device != "cpu"
    launch = prepare_launch(config, settings, None, on_gpu)
    shards = list(launch.commands)
    # A task that cannot use the GPU that it asked for must fail, and not fall back to the CPU.
    device = ["engine.device=cuda"] if on_gpu and config.engine.device == "auto" else []
    # Options in `additional_parameters` override the named arguments of `update_parameters`.
    options = {name.replace("-", "_"): value for name, value in launcher.options.items()}
    for start in range(0, len(shards), _ARRAY_TASKS):
        group = shards[start : start + _ARRAY_TASKS]
        executor = submitit.SlurmExecutor(launch.logs / "slurm")
        executor.update_parameters(
            job_name="batchspec",
            partition=launcher.partition,
            account=launcher.account,
            time=launcher.minutes,
            gres=f"gpu:{config.engine.gpus}" if launcher.gpus else None,
            cpus_per_task=launcher.cpus,
            srun_args=["--ntasks=1", f"--cpus-per-task={launcher.cpus}"],
            mem=launcher.memory,
            array_parallelism=launcher.parallel or _ARRAY_TASKS,
            signal_delay_s=launcher.warning_seconds,
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={"requeue": True} | options,
        )
        task = partial(run_task, max_requeues=launcher.max_requeues)
        try:
            with _clean_environment():
                jobs = executor.map_array(task, [launch.commands[i] + device for i in group])
        except submitit.core.utils.FailedJobError as error:
            raise BatchspecError(f"sbatch refused the job: {error}") from error
        print(f"submitted shards {spans(group)} as Slurm job {jobs[0].job_id.partition('_')[0]}")


@contextmanager
def _clean_environment() -> Iterator[None]:
    """Hides the submitter's allocation from sbatch, which passes its environment to the tasks.

    submitit's `clean_env` would also hide SLURM_CONF, and a user's defaults such as SBATCH_ACCOUNT.
    """
    names = list(_GPU_VARIABLES)
    if job := os.environ.get("SLURM_JOB_ID"):
        names += [n for n in os.environ if n.startswith(_ALLOCATION_PREFIXES)]
        # A scratch folder that is named after the allocation is removed with it.
        names += [n for n in _SCRATCH_VARIABLES if job in re.findall(r"\d+", os.environ.get(n, ""))]
    hidden = {
        n: os.environ.pop(n) for n in names if n in os.environ and n not in _CLUSTER_VARIABLES
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def run_task(command: list[str], max_requeues: int) -> None:
    """Run a shard as a child process, so that Slurm's warning can requeue it at any stage.

    submitit's own handler would requeue at once, without waiting for the shard to commit.
    """
    received: list[signal.Signals] = []
    with on_signal(received.append), subprocess.Popen(command) as child:
        told = False
        while child.poll() is None:
            if received and not told:
                child.send_signal(received[0])
                told = True
            try:
                child.wait(0.1)
            except subprocess.TimeoutExpired:
                continue
    status = EXIT_INCOMPLETE if child.returncode < 0 else child.returncode
    # SIGTERM alone is scancel, which must end the job, or preemption, which Slurm requeues itself.
    warned = any(number in _WARNINGS for number in received)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if status == EXIT_INCOMPLETE and warned and restarts < max_requeues:
        subprocess.run(["scontrol", "requeue", _own_job()], check=True)
    if status:
        sys.exit(status)


def _own_job() -> str:
    """This task's id for `scontrol`. The job id of an array's last task would name every task."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]
