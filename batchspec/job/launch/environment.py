"""What a task takes from its environment: the shard that it runs, and its Triton cache."""

import os
import tempfile
from collections.abc import Iterable, Mapping, MutableMapping
from itertools import groupby
from pathlib import Path

from batchspec.core.errors import BatchspecError
from batchspec.core.options import ShardOptions
from batchspec.output.shards import Shard

ARRAY_TASK = "SLURM_ARRAY_TASK_ID"


def choose_shard(options: ShardOptions, recorded: int | None, env: Mapping[str, str]) -> Shard:
    """Choose this task's shard from the settings, or else from Slurm's array and the manifest.

    `recorded` is the manifest's shard count. It takes precedence over the array's size, which
    describes only the latest submission.
    """
    in_array = ARRAY_TASK in env
    count = options.count or recorded
    if options.offset and (options.index is not None or not in_array):
        raise BatchspecError("shard.offset applies only to an index taken from a Slurm array")
    if options.index is None and (_number(env, "SLURM_STEP_NUM_TASKS") or 1) > 1:
        raise BatchspecError(
            "srun started several tasks, which would all run one shard; use one task for each "
            "array index, or give each task its own shard.index"
        )
    if count is None:
        count = _array_size(env, options.offset) if in_array else 1

    if options.index is not None:
        index, origin = options.index, f"shard.index={options.index}"
    elif in_array:
        task = _number(env, ARRAY_TASK) or 0
        index = task + options.offset
        origin = f"array task {task} with shard.offset={options.offset}"
    elif count == 1:
        index, origin = 0, ""
    else:
        raise BatchspecError(
            f"shard.count is {count}: set shard.index, run in a Slurm array, or use a launcher"
        )
    if not 0 <= index < count:
        raise BatchspecError(
            f"{origin} is not one of the shards 0 to {count - 1} (shard.count={count})"
        )
    return Shard(index, count)


def use_local_triton_cache(env: MutableMapping[str, str]) -> None:
    """Keep Triton's compiled kernels off a shared home folder, where tasks' writes collide.

    A requeued task keeps its job id, and so finds its kernels again on the same node.
    """
    if env.get("TRITON_CACHE_DIR") or env.get("TRITON_HOME"):
        return
    root = Path(env.get("SLURM_TMPDIR") or tempfile.gettempdir(), f"batchspec-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    owner = root.lstat()
    if owner.st_uid != os.getuid() or owner.st_mode & 0o022:  # Triton runs the code it finds there
        raise BatchspecError(f"other users can write to {root}; set TRITON_CACHE_DIR")
    env["TRITON_CACHE_DIR"] = str(root / f"triton-{env.get('SLURM_JOB_ID', 'local')}")


def spans(indices: Iterable[int]) -> str:
    """Format shard indices as Slurm's `--array` does, such as 0-2,7."""
    runs = ([i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _array_size(env: Mapping[str, str], offset: int) -> int:
    names = ("MIN", "MAX", "COUNT")
    least, most, count = (_number(env, f"SLURM_ARRAY_TASK_{name}") for name in names)
    if count is None or offset or (least, most) != (0, count - 1):
        raise BatchspecError(
            f"this array ({count} tasks, from {least} to {most}) does not say how many shards "
            "a new job has. Submit --array=0-N, or set shard.count, with shard.offset=-1 if the "
            "array starts at 1."
        )
    return count


def _number(env: Mapping[str, str], name: str) -> int | None:
    try:
        return int(env[name]) if name in env else None
    except ValueError:
        raise BatchspecError(f"{name}={env[name]!r} is not a number") from None
