"""The groups of settings that the command line and the Python API share."""

from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

import yaml

from batchspec.core.errors import BatchspecError
from batchspec.core.schema import (
    POSITIVE,
    Auto,
    Flag,
    PathText,
    Rule,
    Syntax,
    Text,
    one_of,
    validate,
    whole,
)

MAX_ROWS = 10**15
MAX_GPUS = 16
MAX_SHARDS = 100_000
MAX_DRAFTS = 63  # A draft's ancestors are stored as the bits of a non-negative int64.
MAX_TOP_LOGPROBS = 128

_DEVICE = Rule(
    "auto, cpu, cuda or cuda:N", str, {"pattern": r"^(auto|cpu|cuda(:\d+)?)$"}, before=str
)


@dataclass(frozen=True, kw_only=True)
class LogprobsConfig:
    """Which of the model's log-probabilities to record. None of them changes the text."""

    logprobs: Flag = False
    top_logprobs: Annotated[int, whole(0, MAX_TOP_LOGPROBS)] = 0
    prompt_logprobs: Flag = False

    def __post_init__(self) -> None:
        validate(self, "output")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name: PathText
    revision: Text | None = None
    dtype: Annotated[str, one_of("auto", "bfloat16", "float16", "float32")] = "auto"
    quantization: Annotated[str | None, one_of("fp8")] = None
    kv_cache_dtype: Annotated[str, one_of("auto", "fp8")] = "auto"

    def __post_init__(self) -> None:
        if not self.name:
            raise BatchspecError("model.name is not set: give a Hub name or a folder")
        validate(self, "model")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: Annotated[str, _DEVICE] = "auto"
    gpus: Annotated[int, whole(1, MAX_GPUS)] = 1
    max_requests: Annotated[int | Auto, whole(1, 16384, or_auto=True)] = "auto"
    kv_cache_tokens: Annotated[int | Auto, whole(1, 2**31 - 1, or_auto=True)] = "auto"

    def __post_init__(self) -> None:
        validate(self, "engine")


@cache
def _drafter_keys() -> dict[str, frozenset[str]]:
    """Maps each drafter to the keys that its file in conf/drafter lists."""
    configs = (files("batchspec_conf") / "drafter").iterdir()
    blocks = [yaml.safe_load(file.read_text()) for file in configs if file.name.endswith(".yaml")]
    return dict(sorted((block["kind"], frozenset(block)) for block in blocks))


@dataclass(frozen=True, kw_only=True)
class DrafterOptions:
    kind: str = "auto"
    name: Annotated[Any, Syntax.PATH] = None  # The API also takes a transformers model in memory.
    tokens: Annotated[int | Auto, whole(1, MAX_DRAFTS, or_auto=True)] = "auto"
    top_k: Annotated[int, whole(1, 16)] = 1
    depth: Annotated[int | Auto, whole(1, MAX_DRAFTS, or_auto=True)] = "auto"
    suffix: Flag = False

    def __post_init__(self) -> None:
        takes = _drafter_keys()
        one_of(*takes).check("drafter", self.kind)
        validate(self, "drafter")
        if "name" in takes[self.kind] and self.name in (None, ""):
            raise BatchspecError(f"drafter={self.kind} needs its weights: set drafter.name")
        for field in fields(self):
            key = field.name
            if key not in takes[self.kind] and getattr(self, key) != field.default:
                takers = "|".join(kind for kind in takes if key in takes[kind])
                raise BatchspecError(
                    f"drafter={self.kind} takes no drafter.{key}; use drafter={takers}"
                )


@dataclass(frozen=True)
class TrainOptions:
    kind: str
    drafts: int  # Training and evaluation draft chains of this many tokens.
    minutes: Annotated[float, POSITIVE]

    def __post_init__(self) -> None:
        validate(self, "train")

    @classmethod
    def of(cls, kind: str, tokens: Any, minutes: Any) -> "TrainOptions":
        kind = "eagle" if kind == "auto" else kind  # A job's own file seldom names a drafter.
        if kind not in ("eagle", "glide"):
            raise BatchspecError(f"job=train_drafter trains drafter=eagle or glide, not {kind}")
        whole(1, 16, or_auto=True).check("drafter.tokens", tokens)
        return cls(kind, 4 if tokens == "auto" else tokens, 10 if minutes is None else minutes)


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    index: Annotated[int | None, whole(0, MAX_SHARDS - 1)] = None
    count: Annotated[int | None, whole(1, MAX_SHARDS)] = None
    offset: Annotated[int, whole(-MAX_SHARDS, MAX_SHARDS)] = 0

    def __post_init__(self) -> None:
        validate(self, "shard")
