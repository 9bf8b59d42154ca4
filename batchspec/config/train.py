"""The settings of `job=train_drafter`, which takes the rest from the job that it learns from."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from batchspec.config.job import job_prompt_options, job_sampling
from batchspec.config.keys import default_settings, flatten
from batchspec.core.errors import BatchspecError
from batchspec.core.options import EngineOptions, ModelOptions, TrainOptions
from batchspec.inputs.options import DELIMITER, InputOptions
from batchspec.output.stores.location import Location, locate

# Training reads the keys with these prefixes itself. The others describe the source job.
_OWN = (
    "model.",
    "engine.",
    "train.",
    "input.path",
    "input.limit",
    "input.allow_partial",
    "output.dir",
)
_OWN_DRAFTER = ("drafter.kind", "drafter.tokens")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    source: Location
    limit: int | None
    output: Path
    engine: EngineOptions
    train: TrainOptions
    _model: Mapping[str, Any]
    # These are the generation settings that differ from their defaults, by dotted key.
    _others: Mapping[str, Any]

    def model(self, name: str, revision: str | None) -> ModelOptions:
        """Returns the source job's model, given by the arguments, unless model.name differs."""
        given = dict(self._model)
        if given["name"] in (None, name):
            given |= {"name": name, "revision": given["revision"] or revision}
        return ModelOptions(**given)

    def refuse_others(self, pinned: Mapping[str, Any]) -> None:
        """Refuses generation settings that differ from the source job's manifest.

        Those that agree are allowed, so that the job's own file can be reused for training.
        """
        for key, value in self._others.items():
            if key not in pinned or key == "output.keep_from":
                raise BatchspecError(f"{key} does not apply to job=train_drafter; leave it unset")
            if value != pinned[key]:
                raise BatchspecError(
                    f"{key} is {value!r}, but job=train_drafter follows the job in {self.source}, "
                    f"which has {pinned[key]!r}"
                )


def train_config(settings: Mapping[str, Any]) -> TrainConfig:
    source, output, drafter = settings["input"], settings["output"], settings["drafter"]
    if not source["path"]:
        raise BatchspecError("input.path is not set: give the output.dir of a job to learn from")
    if not output["dir"]:
        raise BatchspecError("output.dir is not set: give a new folder for the head")
    if "://" in output["dir"]:
        raise BatchspecError("job=train_drafter needs an output.dir on a mounted filesystem")
    if settings["launcher"]["kind"] != "none":
        raise BatchspecError("job=train_drafter runs in this process; set launcher=none")
    if settings["engine"]["gpus"] != 1:
        raise BatchspecError("job=train_drafter runs on one GPU; set engine.gpus=1")
    train = TrainOptions.of(drafter["kind"], drafter["tokens"], settings["train"]["minutes"])
    return TrainConfig(
        source=locate(source["path"], "input.path"),
        limit=InputOptions(path=source["path"], limit=source["limit"]).limit,
        output=Path(output["dir"]),
        engine=EngineOptions(**settings["engine"]),
        train=train,
        _model=settings["model"],
        _others=_generating_settings(settings, train.kind),
    )


def _generating_settings(settings: Mapping[str, Any], drafter: str) -> dict[str, Any]:
    """Returns the generation settings that were changed, in the form that a manifest records."""
    defaults = default_settings(drafter=drafter, launcher="none")
    others = {
        key: value
        for key, value in flatten(settings)
        if value != defaults[key] and not key.startswith(_OWN + _OWN_DRAFTER)
    }
    sampling, columns = job_sampling(**settings["sampling"])
    stored = {
        "sampling": asdict(sampling) | {"columns": columns or None},
        "prompt": asdict(job_prompt_options(**settings["prompt"])),
    }
    if "input.delimiter" in others:
        others["input.delimiter"] = DELIMITER.check("input.delimiter", others["input.delimiter"])
    if others.pop("prompt.template_file", None):
        others["prompt.template"] = None  # The file's text replaces this None below.
    if others.pop("prompt.chat_template_file", None):
        others["prompt.chat_template"] = None
    return others | {k: v for k, v in flatten(json.loads(json.dumps(stored))) if k in others}
