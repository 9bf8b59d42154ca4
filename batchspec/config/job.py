"""A job's settings, validated once."""

import json
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from batchspec.config.recipe import RecipeOptions, ScoreOptions, recipe_options, score_options
from batchspec.core.errors import BatchspecError
from batchspec.core.options import (
    MAX_GPUS,
    MAX_SHARDS,
    DrafterOptions,
    EngineOptions,
    LogprobsConfig,
    ModelOptions,
    ShardOptions,
)
from batchspec.core.sampling import STRUCTURES, Sampling
from batchspec.core.schema import (
    NON_EMPTY,
    Auto,
    Flag,
    PathText,
    Rule,
    Syntax,
    Text,
    number,
    one_of,
    tuple_of,
    validate,
    whole,
)
from batchspec.inputs.options import InputOptions
from batchspec.output.export.options import ExportOptions
from batchspec.output.stores.location import Location, locate
from batchspec.text.chat.tools import standard_tools
from batchspec.text.options import PromptOptions
from batchspec.text.parsers.reasoning import THINK_TAGS
from batchspec.text.row_settings import setting_columns

log = logging.getLogger(__name__)

# Each of these keys belongs to one command, and every other command refuses it.
_OTHER_COMMANDS = {
    "train.minutes": "train_drafter",
    "preview.rows": "preview",
    **dict.fromkeys(("estimate.minutes", "estimate.hours", "estimate.seed"), "estimate"),
    "status.verify": "status",
    **{f"export.{field.name}": "export" for field in fields(ExportOptions)},
}
# Each line of an OpenAI batch file decides these for itself.
_NOT_FOR_OPENAI = (
    *("prompt.column", "prompt.template", "prompt.template_file", "prompt.chat"),
    *("prompt.add_special_tokens", "prompt.parse_json", "sampling.columns"),
    *("prompt.tools", "output.parse_json"),
)
# Other commands know these columns by name, so nothing else may be stored under one.
_OPTIONAL_COLUMNS = (
    *("token_ids", "truncated_tokens", "reasoning", "tool_calls", "messages", "tools", "prompt"),
    *("logprobs", "top_token_ids", "top_logprobs", "prompt_logprobs"),
)
_REDO_REASONS = ("error", "length")
# The launcher sets these sbatch options, because requeueing and one task per shard depend on them.
_RESERVED = {
    "array",
    "signal",
    "ntasks",
    "ntasks-per-node",
    "nodes",
    "output",
    "error",
    "no-requeue",
}
_TAGS = tuple_of(
    f"an opening tag and another that closes it, like {list(THINK_TAGS)}",
    NON_EMPTY,
    holds=lambda tags: len(tags) == len(set(tags)) == 2,
)
_REDO = tuple_of(
    "error, length, rejected or a list of them", one_of(*_REDO_REASONS, "rejected"), single=str
)
_DEVICE = Rule("cpu or cuda:N", str, {"pattern": r"^(cpu|cuda:\d+)$"})
_DEVICES = Rule(
    "auto or a list like [cuda:0,cuda:1]", list, {"min_length": 1}, (_DEVICE,), or_auto=True
)


@dataclass(frozen=True, kw_only=True)
class OutputOptions(LogprobsConfig):
    dir: PathText
    flush_seconds: Annotated[float, number("a number from 0", ge=0, lt=math.inf)]
    token_ids: Flag
    reasoning: Flag
    # The tags are None unless `reasoning` is set.
    reasoning_tags: Annotated[tuple[str, str] | None, _TAGS, Syntax.TEXT_LIST]
    tool_calls: Flag
    messages: Flag
    prompt: Flag
    parse_json: Annotated[Text | None, NON_EMPTY]
    max_error_rate: Annotated[float, number("from 0 to 1", ge=0, le=1)]
    keep_from: PathText | None
    # Rows with these finish reasons are generated again. It is None unless `keep_from` is set.
    redo: Annotated[tuple[str, ...] | None, _REDO]

    def __post_init__(self) -> None:
        if not self.dir:
            raise BatchspecError("output.dir is not set: name a folder for the results")
        validate(self, "output")
        folder = self.path
        if self.parse_json in _OPTIONAL_COLUMNS:
            raise BatchspecError(f"output.parse_json={self.parse_json} is another column's name")
        if self.reasoning:
            object.__setattr__(self, "reasoning_tags", self.reasoning_tags or THINK_TAGS)
        elif self.reasoning_tags is not None:
            raise BatchspecError("output.reasoning_tags needs output.reasoning=true")
        if self.keep_from is None:
            if self.redo is not None:
                raise BatchspecError("output.redo needs output.keep_from, the earlier job's folder")
        elif locate(self.keep_from, "output.keep_from").resolve() == folder.resolve():
            raise BatchspecError("output.keep_from must be another folder than output.dir")
        else:
            reasons = _REDO_REASONS if self.redo is None else self.redo
            object.__setattr__(self, "redo", tuple(sorted(set(reasons))))

    @property
    def logprobs_config(self) -> LogprobsConfig:
        return LogprobsConfig(**{f.name: getattr(self, f.name) for f in fields(LogprobsConfig)})

    @property
    def path(self) -> Location:
        return locate(self.dir)


@dataclass(frozen=True, kw_only=True)
class LocalLauncher:
    devices: Annotated[Sequence[str] | Auto, _DEVICES]

    def __post_init__(self) -> None:
        validate(self, "launcher")
        gpus = [device for device in self.devices if device.startswith("cuda")]
        if gpus and len(set(gpus)) < len(self.devices):
            raise BatchspecError("launcher.devices must be different GPUs, or all cpu")


@dataclass(frozen=True, kw_only=True)
class SlurmLauncher:
    partition: Text | None
    account: Text | None
    minutes: Annotated[int, whole(1, 10**6)]
    gpus: Annotated[int, whole(0, MAX_GPUS)]
    cpus: Annotated[int, whole(1, 1024)]
    memory: Text | None
    parallel: Annotated[int | None, whole(1, MAX_SHARDS)]
    warning_seconds: Annotated[int, whole(1, 65535)]
    max_requeues: Annotated[int, whole(0, 10**6)]
    options: Annotated[Mapping[str, Any], Rule("a mapping, like {constraint:h100}", Mapping)]

    def __post_init__(self) -> None:
        validate(self, "launcher")
        if self.warning_seconds >= 60 * self.minutes:
            raise BatchspecError("launcher.warning_seconds must be shorter than launcher.minutes")
        given = {"partition": self.partition, "account": self.account, "mem": self.memory}
        for name, value in (given | dict(self.options)).items():
            # Each option becomes one line of a batch script.
            if not re.fullmatch(r"[a-z][a-z_-]*", str(name)) or re.search(r"[\r\n]", str(value)):
                raise BatchspecError(f"launcher: {name}={value!r} is not an sbatch option")
            if name.replace("_", "-") in _RESERVED:
                raise BatchspecError(f"launcher.options cannot set {name}: the launcher sets it")


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """Each field that is a dataclass gives the schema of the section with its name."""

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
    recipe: RecipeOptions | None
    score: ScoreOptions | None

    def __post_init__(self) -> None:
        if isinstance(slurm := self.launcher, SlurmLauncher) and slurm.gpus not in (
            0,
            1,
            self.engine.gpus,
        ):
            raise BatchspecError(
                f"launcher.gpus={slurm.gpus} would leave GPUs idle or lacking; set "
                f"engine.gpus={slurm.gpus} to split the model over them"
            )
        if self.output.parse_json and (
            self.sampling.json_schema is None or self.sampling_columns.keys() & set(STRUCTURES)
        ):
            raise BatchspecError(
                "output.parse_json takes its column's type from sampling.json_schema, so that "
                "must be set, and be the same for every row"
            )

    @property
    def columns(self) -> list[str]:
        """The input columns that the job is known to need, spelled as the user gave them."""
        answer = [self.score.column] if self.score and self.score.column else []
        return [] if self.recipe else self.prompt.columns + answer

    @property
    def logprobs_config(self) -> LogprobsConfig:
        scores_answers = bool(self.score and self.score.column)
        config = self.output.logprobs_config
        return replace(config, logprobs=config.logprobs or scores_answers)

    @property
    def has_tools(self) -> bool:
        """Tells whether the job's conversations may offer or call tools."""
        lines_may = self.input.format == "openai" and self.prompt.version > 1
        return self.output.tool_calls or bool(self.prompt.tools) or lines_may


def _is_set(settings: Mapping[str, Any], key: str) -> bool:
    section, name = key.split(".")
    return settings[section][name] is not None


def refuse_other_commands_keys(settings: Mapping[str, Any], command: str) -> None:
    for key, owner in _OTHER_COMMANDS.items():
        if owner != command and _is_set(settings, key):
            raise BatchspecError(f"{key} applies only to job={owner}")


def job_config(settings: Mapping[str, Any]) -> JobConfig:
    refuse_other_commands_keys(settings, "generate")
    for key in _NOT_FOR_OPENAI if settings["input"]["format"] == "openai" else ():
        if _is_set(settings, key):
            raise BatchspecError(f"{key} does not apply to input.format=openai: each line decides")
    sampling, columns = job_sampling(**settings["sampling"])
    recipe, score = recipe_options(settings), score_options(settings)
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
        launcher=_launcher(**settings["launcher"]),
        recipe=recipe,
        score=score,
    )


def _launcher(kind: str, **settings: Any) -> LocalLauncher | SlurmLauncher | None:
    if kind == "none":
        return None
    return LocalLauncher(**settings) if kind == "local" else SlurmLauncher(**settings)


def job_sampling(columns: object, **settings: Any) -> tuple[Sampling, dict[str, str]]:
    """Returns the job's sampling, and the column of each setting that varies by row."""
    return Sampling(**settings), setting_columns(columns)


def job_prompt_options(
    template_file: str | None, chat_template_file: str | None, **settings: Any
) -> PromptOptions:
    if os.path.isfile(template := settings["template"] or ""):
        raise BatchspecError(
            f"prompt.template is the text itself; for a file, set prompt.template_file={template}"
        )
    if field := re.search(r"\{\{\s*\w+\s*\}\}", settings["system"] or ""):
        log.warning("prompt.system is not a template, so the model will read %s", field[0])
    if template_file is not None:
        if settings["template"] is not None:
            raise BatchspecError("set prompt.template or prompt.template_file, not both")
        settings["template"] = _read_text(template_file, "prompt.template_file")
    if chat_template_file is not None:
        settings["chat_template"] = _read_text(chat_template_file, "prompt.chat_template_file")
    if (tools := settings["tools"] or "").lower().endswith(".json"):
        if not (given := standard_tools(_read_text(tools, "prompt.tools"), tools)):
            raise BatchspecError(f"prompt.tools={tools} holds no tools")
        settings["tools"] = json.dumps(given)
    return PromptOptions(**settings)


def _read_text(path: str, key: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BatchspecError(f"cannot read {key}: {error}") from error
