"""The groups of settings that only a job has, and the schema of every key."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from batchspec.core.errors import BatchspecError
from batchspec.core.options import (
    MAX_ROWS,
    MAX_SHARDS,
    DrafterOptions,
    EngineOptions,
    LogprobsConfig,
    ModelOptions,
    ShardOptions,
)
from batchspec.core.sampling import Sampling
from batchspec.core.schema import (
    NON_EMPTY,
    Auto,
    Flag,
    PathText,
    Rule,
    Syntax,
    Text,
    hint_parts,
    list_to_tuple,
    number,
    one_of,
    validate,
    whole,
)
from batchspec.inputs.options import InputOptions
from batchspec.text.options import PromptOptions

_REDO_REASONS = ("error", "length")
_THINK_TAGS = ("<think>", "</think>")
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


def _two_different(tags: tuple[str, ...]) -> tuple[str, ...]:
    if len(tags) != 2 or tags[0] == tags[1]:
        raise ValueError("reasoning needs two different tags")
    return tags


_TAGS = Rule(
    f"an opening tag and another that closes it, like {list(_THINK_TAGS)}",
    tuple,
    items=(NON_EMPTY, ...),
    before=list_to_tuple,
    after=_two_different,
)
_REDO = Rule(
    "error, length or a list of them",
    tuple,
    items=(one_of(*_REDO_REASONS), ...),
    before=lambda given: (given,) if isinstance(given, str) else list_to_tuple(given),
    after=lambda reasons: tuple(sorted(set(reasons))),
)
_DEVICES = Rule(
    "auto or a list like [cuda:0,cuda:1]",
    list,
    {"min_length": 1},
    items=(Rule("cpu or cuda:N", str, {"pattern": r"^(cpu|cuda:\d+)$"}),),
    or_auto=True,
)


@dataclass(frozen=True, kw_only=True)
class OutputOptions(LogprobsConfig):
    dir: PathText
    flush_seconds: Annotated[float, number("a number from 0", ge=0, lt=math.inf)]
    token_ids: Flag
    reasoning: Flag
    # The tags are None unless `reasoning` is set.
    reasoning_tags: Annotated[tuple[str, str] | None, _TAGS, Syntax.TEXT_LIST]
    max_error_rate: Annotated[float, number("from 0 to 1", ge=0, le=1)]
    keep_from: PathText | None
    # Rows with these finish reasons are generated again. It is None unless `keep_from` is set.
    redo: Annotated[tuple[str, ...] | None, _REDO]

    def __post_init__(self) -> None:
        if not self.dir:
            raise BatchspecError("output.dir is not set: name a folder for the results")
        if "://" in self.dir:
            raise BatchspecError(f"output.dir must be on a mounted filesystem, not {self.dir}")
        validate(self, "output")
        if self.reasoning:
            object.__setattr__(self, "reasoning_tags", self.reasoning_tags or _THINK_TAGS)
        elif self.reasoning_tags is not None:
            raise BatchspecError("output.reasoning_tags needs output.reasoning=true")
        if self.keep_from is None:
            if self.redo is not None:
                raise BatchspecError("output.redo needs output.keep_from, the earlier job's folder")
        elif Path(self.keep_from).resolve() == self.path.resolve():
            raise BatchspecError("output.keep_from must be another folder than output.dir")
        elif self.redo is None:
            object.__setattr__(self, "redo", _REDO_REASONS)

    @property
    def logprobs_config(self) -> LogprobsConfig:
        return LogprobsConfig(**{f.name: getattr(self, f.name) for f in fields(LogprobsConfig)})

    @property
    def path(self) -> Path:
        return Path(self.dir)


@dataclass(frozen=True, kw_only=True)
class PreviewOptions:
    rows: Annotated[int | None, whole(1, MAX_ROWS)]

    def __post_init__(self) -> None:
        validate(self, "preview")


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
    gpus: Annotated[int, whole(0, 1)]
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


def launcher_options(kind: str, **settings: Any) -> LocalLauncher | SlurmLauncher | None:
    if kind == "none":
        return None
    return LocalLauncher(**settings) if kind == "local" else SlurmLauncher(**settings)


_SECTIONS: tuple[tuple[str, Any], ...] = (
    ("model", ModelOptions),
    ("input", InputOptions),
    ("prompt", PromptOptions),
    ("sampling", Sampling),
    ("drafter", DrafterOptions),
    ("engine", EngineOptions),
    ("shard", ShardOptions),
    ("output", OutputOptions),
    ("preview", PreviewOptions),
    ("launcher", LocalLauncher),
    ("launcher", SlurmLauncher),
)
KEY_TYPES = {f"{section}.{f.name}": f.type for section, cls in _SECTIONS for f in fields(cls)} | {
    # No option class has a field for these keys.
    "prompt.template_file": PathText,
    "sampling.columns": Annotated[Mapping[str, str], Syntax.MAPPING],
    "export.path": PathText,
    "train.minutes": float | None,
}


def keys_with(*syntaxes: Syntax) -> frozenset[str]:
    """Returns the dotted keys whose fields are annotated with one of these syntaxes."""
    return frozenset(
        key for key, hint in KEY_TYPES.items() if any(part in syntaxes for part in hint_parts(hint))
    )
