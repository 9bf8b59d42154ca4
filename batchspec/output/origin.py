"""Where a job's input came from. It is meant to be published, so it holds names and no paths."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter


@dataclass(frozen=True)
class UpstreamJob:
    steps: int  # This is 1 if the job's rows were the input, 2 if they were that job's, and so on.
    folder: str
    job_id: str
    model: str
    source: str | None  # as in `Origin`


@dataclass(frozen=True)
class Origin:
    # This is a Hub dataset's id, or else the last part of the input's path. Some inputs have none.
    source: str | None
    on_hub: bool = False
    upstream: tuple[UpstreamJob, ...] = ()

    @classmethod
    def from_json(cls, data: Any) -> "Origin":
        return TypeAdapter(cls).validate_json(json.dumps(data), strict=True)
