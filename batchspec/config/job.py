"""A job's settings, validated once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchspec.data.input_options import InputOptions
from batchspec.data.template import PromptOptions
from batchspec.errors import BatchspecError
from batchspec.options import (
    DrafterOptions,
    EngineOptions,
    ModelOptions,
    ShardOptions,
    check_flag,
)
from batchspec.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    dir: str
    flush_seconds: float
    token_ids: bool

    def __post_init__(self) -> None:
        if not self.dir:
            raise BatchspecError("output.dir is not set")
        if "://" in self.dir:
            raise BatchspecError(f"output.dir must be on a mounted filesystem, not {self.dir}")
        if type(self.flush_seconds) not in (int, float) or not 0 <= self.flush_seconds < math.inf:
            raise BatchspecError(
                f"output.flush_seconds must be a number from 0, not {self.flush_seconds!r}"
            )
        check_flag("output.token_ids", self.token_ids)

    @property
    def path(self) -> Path:
        return Path(self.dir).expanduser()


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    model: ModelOptions
    input: InputOptions
    prompt: PromptOptions
    sampling: Sampling
    drafter: DrafterOptions
    engine: EngineOptions
    shard: ShardOptions
    output: OutputOptions


def job_config(settings: Mapping[str, Any]) -> JobConfig:
    return JobConfig(
        model=ModelOptions(**settings["model"]),
        input=InputOptions(**settings["input"]),
        prompt=_prompt_options(**settings["prompt"]),
        sampling=Sampling(**settings["sampling"]),
        drafter=DrafterOptions(**settings["drafter"]),
        engine=EngineOptions(**settings["engine"]),
        shard=ShardOptions(**settings["shard"]),
        output=OutputOptions(**settings["output"]),
    )


def _prompt_options(template_file: str | None, **settings: Any) -> PromptOptions:
    if template_file is not None:
        if settings["template"] is not None:
            raise BatchspecError("set prompt.template or prompt.template_file, not both")
        try:
            settings["template"] = Path(template_file).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise BatchspecError(f"cannot read prompt.template_file: {error}") from error
    return PromptOptions(**settings)
