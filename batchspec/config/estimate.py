"""The settings of `job=estimate`: its own, and those of the job that it tries."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from batchspec.config.job import JobConfig, job_config
from batchspec.core.schema import POSITIVE, validate, whole


@dataclass(frozen=True, kw_only=True)
class EstimateConfig:
    job: JobConfig
    minutes: Annotated[float, POSITIVE] = 5
    hours: Annotated[float, POSITIVE] = 4
    seed: Annotated[int, whole(0)] = 0

    def __post_init__(self) -> None:
        validate(self, "estimate")


def estimate_config(settings: Mapping[str, Any]) -> EstimateConfig:
    own = {name: value for name, value in settings["estimate"].items() if value is not None}
    # A given output.dir matters only in that its files are not input.
    output = settings["output"] | {"dir": settings["output"]["dir"] or os.devnull}
    job = job_config(
        {**settings, "output": output, "estimate": dict.fromkeys(settings["estimate"])}
    )
    return EstimateConfig(job=job, **own)
