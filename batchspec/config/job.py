"""A job's settings, validated once."""

import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchspec.config.keys import flatten
from batchspec.config.launcher import LocalLauncher, SlurmLauncher, launcher_options
from batchspec.core.errors import BatchspecError
from batchspec.core.options import (
    DrafterOptions,
    EngineOptions,
    LogprobsConfig,
    ModelOptions,
    ShardOptions,
    check_choice,
    check_flag,
)
from batchspec.core.sampling import Sampling
from batchspec.inputs.options import InputOptions
from batchspec.text.options import PromptOptions
from batchspec.text.row_settings import setting_columns

log = logging.getLogger(__name__)

_REDO = ("error", "length")
_THINK_TAGS = ("<think>", "</think>")
_OTHER_COMMANDS = {
    "train.minutes": "train_drafter",
    "preview.rows": "preview",
    "export.path": "export",
}
_NOT_FOR_OPENAI = (
    *("prompt.column", "prompt.template", "prompt.template_file", "prompt.chat"),
    *("prompt.add_special_tokens", "sampling.columns"),
)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    dir: str
    flush_seconds: float
    token_ids: bool
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool
    reasoning: bool
    reasoning_tags: tuple[str, str] | None  # None unless `reasoning` is set
    max_error_rate: float
    keep_from: str | None
    redo: tuple[str, ...] | None  # finish reasons; None unless `keep_from` is set

    def __post_init__(self) -> None:
        if not self.dir:
            raise BatchspecError("output.dir is not set: name a folder for the results")
        if "://" in self.dir:
            raise BatchspecError(f"output.dir must be on a mounted filesystem, not {self.dir}")
        if type(self.flush_seconds) not in (int, float) or not 0 <= self.flush_seconds < math.inf:
            raise BatchspecError(
                f"output.flush_seconds must be a number from 0, not {self.flush_seconds!r}"
            )
        check_flag("output.token_ids", self.token_ids)
        check_flag("output.reasoning", self.reasoning)
        object.__setattr__(self, "reasoning_tags", self._tags())
        _ = self.logprobs_config  # checks its three keys
        if type(self.max_error_rate) not in (int, float) or not 0 <= self.max_error_rate <= 1:
            raise BatchspecError(
                f"output.max_error_rate must be from 0 to 1, not {self.max_error_rate!r}"
            )
        if self.keep_from is None and self.redo is not None:
            raise BatchspecError("output.redo needs output.keep_from, the earlier job's folder")
        if self.keep_from is not None:
            if Path(self.keep_from).resolve() == self.path.resolve():
                raise BatchspecError("output.keep_from must be another folder than output.dir")
            given = _REDO if self.redo is None else self.redo
            reasons = given if isinstance(given, list | tuple) else [given]
            for reason in reasons:
                check_choice("output.redo", reason, _REDO)
            object.__setattr__(self, "redo", tuple(sorted(set(reasons))))

    def _tags(self) -> tuple[str, ...] | None:
        tags = self.reasoning_tags
        if tags is None:
            return _THINK_TAGS if self.reasoning else None
        if not self.reasoning:
            raise BatchspecError("output.reasoning_tags needs output.reasoning=true")
        texts = isinstance(tags, list | tuple) and all(isinstance(t, str) and t for t in tags)
        if not texts or len(tags) != 2 or tags[0] == tags[1]:
            raise BatchspecError(
                f"output.reasoning_tags must be an opening tag and another that closes it, like "
                f"{list(_THINK_TAGS)}, not {tags!r}"
            )
        return tuple(tags)

    @property
    def logprobs_config(self) -> LogprobsConfig:
        return LogprobsConfig(
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )

    @property
    def path(self) -> Path:
        return Path(self.dir)


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    model: ModelOptions
    input: InputOptions
    prompt: PromptOptions
    sampling: Sampling
    sampling_columns: dict[str, str]  # by setting, the column that holds each row's own value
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
    """The job's own settings, and by setting the column that holds each row's."""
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
