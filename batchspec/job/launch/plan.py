"""What the launchers share: plan and check the job once, and list the shards still to run."""

import os
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchspec.config.job import JobConfig
from batchspec.config.job_file import job_file_text
from batchspec.core.errors import BatchspecError
from batchspec.job.feeding.preprocess import InputPreprocessor
from batchspec.job.job import Job
from batchspec.job.launch.environment import ARRAY_TASK
from batchspec.output.card.publish import Card
from batchspec.output.folder import OutputFolder
from batchspec.output.shards import Shard


@dataclass(frozen=True)
class Launch:
    logs: Path  # a folder that the tasks can reach, for their settings and Slurm's logs
    commands: dict[int, list[str]]  # the command line of each unfinished shard


def prepare_launch(
    config: JobConfig, settings: Mapping[str, Any], default_count: int | None, on_gpu: bool
) -> Launch:
    """Check and pin the job. `settings` is the composed tree that `config` was made from."""
    if config.shard.index is not None or config.shard.offset or ARRAY_TASK in os.environ:
        raise BatchspecError(
            "a launcher chooses the shards itself: set no shard.index or shard.offset, and do not "
            "run it inside a Slurm array"
        )
    folder = OutputFolder(config.output.path)
    manifest = folder.manifest()
    count = config.shard.count or (len(manifest.shards) if manifest else default_count)
    if count is None:
        raise BatchspecError("set shard.count to the number of tasks that should share the job")
    unfinished = list(range(count))
    if manifest:
        parts, _ = folder.list_parts()
        missing = (
            s
            for s in manifest.shards
            if folder.committed(manifest, s, parts[s.index]).checked().missing
        )
        unfinished = [shard.index for shard in missing]
    job = Job(config, folder, manifest, Shard(0, count), finished=not unfinished)
    if manifest and not unfinished:
        Card(folder, manifest).settle()
        print(f"all {count} shards are already complete in {folder.data}")
        return Launch(_mounted_logs(folder), {})

    import torch

    from batchspec.drafters.load import prepare_drafter
    from batchspec.models.config import read_spec
    from batchspec.models.load import check_ranks, choose_dtype
    from batchspec.models.quantization import with_precision

    spec = with_precision(read_spec(job.checkpoint), config.model)
    preprocessor = InputPreprocessor(job, spec)
    if manifest is None:
        preprocessor.try_first_rows()
    prepare_drafter(config.drafter, spec, preprocessor.tokenizer)
    job.checkpoint.weight_files()  # This downloads the weights once, on a node with a network.
    dtype = choose_dtype(job.dtype, spec, torch.device("cuda" if on_gpu else "cpu"))
    check_ranks(spec, dtype, config.engine.gpus)
    manifest = job.pin(str(dtype).removeprefix("torch."))

    # Tasks read a snapshot, so that a job file or template edited meanwhile does not reach them.
    snapshot = {block: keys for block, keys in settings.items() if block != "launcher"}
    snapshot["command"] = "score" if config.score else "generate"
    snapshot["prompt"] = snapshot["prompt"] | {
        "template": config.prompt.template,
        "template_file": None,
    }
    snapshot["sampling"] = snapshot["sampling"] | {"json_schema": config.sampling.json_schema}
    (logs := _mounted_logs(folder)).mkdir(parents=True, exist_ok=True)
    path = logs / f"job-{uuid.uuid4().hex[:8]}.yaml"
    tools = None if config.prompt.tools_column else config.prompt.tools
    for key, suffix, text in [
        ("tools", ".tools.json", tools),
        ("chat_template_file", ".jinja", config.prompt.chat_template),
    ]:
        if text:
            path.with_suffix(suffix).write_text(text, "utf-8")
            snapshot["prompt"][key] = str(path.with_suffix(suffix))
    path.write_text(job_file_text(snapshot), "utf-8")
    command = [sys.executable, "-m", "batchspec", f"job={path}", f"shard.count={count}"]
    with_rows = [index for index in unfinished if manifest.rows_of(Shard(index, count))]
    return Launch(logs, {index: [*command, f"shard.index={index}"] for index in with_rows})


def _mounted_logs(folder: OutputFolder) -> Path:
    """Slurm cannot write to a bucket, so such a job uses the working directory, as sbatch does."""
    logs = (
        folder.logs if isinstance(folder.logs, Path) else Path("batchspec-logs", folder.path.name)
    )
    return logs.absolute()
