"""A job's settings, validated once."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchspec.config.keys import flatten
from batchspec.config.options import LocalLauncher, OutputOptions, SlurmLauncher, launcher_options
from batchspec.core.errors import BatchspecError
from batchspec.core.options import DrafterOptions, EngineOptions, ModelOptions, ShardOptions
from batchspec.core.sampling import Sampling
from batchspec.inputs.options import InputOptions
from batchspec.text.options import PromptOptions
from batchspec.text.row_settings import setting_columns

log = logging.getLogger(__name__)

# Each of these keys belongs to one command, and every other command refuses it.
_OTHER_COMMANDS = {
    "train.minutes": "train_drafter",
    "preview.rows": "preview",
    "export.path": "export",
}
# Each line of an OpenAI batch file decides these for itself.
_NOT_FOR_OPENAI = (
    *("prompt.column", "prompt.template", "prompt.template_file", "prompt.chat"),
    *("prompt.add_special_tokens", "sampling.columns"),
)


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    model: ModelOptions
    input: InputOptions
    prompt: PromptOptions
    sampling: Sampling
    sampling_columns: dict[str, str]  # This maps a setting to the column with each row's value.
    drafter: DrafterOptions
    engine: EngineOptions
    shard: ShardOptions
    output: OutputOptions
    launcher: LocalLauncher | SlurmLauncher | None


def refuse_other_commands_keys(settings: Mapping[str, Any], command: str) -> None:
    flat = dict(flatten(settings))
    for key, owner in _OTHER_COMMANDS.items():
        if owner != command and flat[key] is not None:
            raise BatchspecError(f"{key} applies only to job={owner}")


def job_config(settings: Mapping[str, Any]) -> JobConfig:
    refuse_other_commands_keys(settings, "generate")
    flat = dict(flatten(settings))
    for key in _NOT_FOR_OPENAI if flat["input.format"] == "openai" else ():
        if flat[key] is not None:
            raise BatchspecError(f"{key} does not apply to input.format=openai: each line decides")
    sampling, columns = job_sampling(**settings["sampling"])
    return JobConfig(
        model=ModelOptions(**settings["model"]),
        input=InputOptions(**settings["input"]),
        prompt=job_prompt_options(**settings["prompt"]),
        sampling=sampling,
        sampling_columns=columns,
        drafter=DrafterOptions(**settings["drafter"]),
        engine=EngineOptions(**settings["engine"]),
        shard=ShardOptions(**settings["shard"]),
        output=OutputOptions(**settings["output"]),
        launcher=launcher_options(**settings["launcher"]),
    )


def job_sampling(columns: object, **settings: Any) -> tuple[Sampling, dict[str, str]]:
    """Returns the job's sampling, and the column of each setting that varies by row."""
    return Sampling(**settings), setting_columns(columns)


def job_prompt_options(template_file: str | None, **settings: Any) -> PromptOptions:
    if os.path.isfile(template := settings["template"] or ""):
        raise BatchspecError(
            f"prompt.template is the text itself; for a file, set prompt.template_file={template}"
        )
    if field := re.search(r"\{\{\s*\w+\s*\}\}", settings["system"] or ""):
        log.warning("prompt.system is not a template, so the model will read %s", field[0])
    if template_file is not None:
        if settings["template"] is not None:
            raise BatchspecError("set prompt.template or prompt.template_file, not both")
        try:
            settings["template"] = Path(template_file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise BatchspecError(f"cannot read prompt.template_file: {error}") from error
    return PromptOptions(**settings)
