"""Validated groups of settings, shared by the command line and the API."""

import math
import re
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from numbers import Integral
from typing import Any, Literal

import yaml

from batchspec.core.errors import BatchspecError

Auto = Literal["auto"]
DTYPES = ("auto", "bfloat16", "float16", "float32")
MAX_ROWS = 10**15
MAX_SHARDS = 100_000
MAX_DRAFTS = 63  # a draft's ancestors are the bits of a non-negative int64
MAX_TOP_LOGPROBS = 128
_MAX_TOP_K = 16


def check_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BatchspecError(f"{key} must be one of {', '.join(choices)}, not {value!r}")


def check_flag(key: str, value: object) -> None:
    if not isinstance(value, bool):
        raise BatchspecError(f"{key} must be true or false, not {value!r}")


def check_whole(key: str, value: Any, least: int, most: int, *unset: str | None) -> None:
    """`unset` is the other value allowed, if any."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value not in unset and not (whole and least <= value <= most):
        either = "".join(f"{word or 'null'} or " for word in unset)
        raise BatchspecError(
            f"{key} must be {either}a whole number from {least} to {most}, not {value!r}"
        )


@dataclass(frozen=True, kw_only=True)
class LogprobsConfig:
    """Which of the model's log-probabilities to record. None of them changes the text."""

    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        check_flag("output.logprobs", self.logprobs)
        check_whole("output.top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        check_flag("output.prompt_logprobs", self.prompt_logprobs)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name: str
    revision: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if not self.name:
            raise BatchspecError("model.name is not set: give a Hub name or a folder")
        check_choice("model.dtype", self.dtype, DTYPES)
        if self.quantization is not None:
            check_choice("model.quantization", self.quantization, ("fp8",))
        check_choice("model.kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8"))


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = "auto"
    max_requests: int | Auto = "auto"
    kv_cache_tokens: int | Auto = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise BatchspecError(
                f"engine.device must be auto, cpu, cuda or cuda:N, not {self.device!r}"
            )
        check_whole("engine.max_requests", self.max_requests, 1, 16384, "auto")
        check_whole("engine.kv_cache_tokens", self.kv_cache_tokens, 1, 2**31 - 1, "auto")


@cache
def _drafter_keys() -> dict[str, frozenset[str]]:
    """Each drafter, with the keys that its file in conf/drafter lists."""
    configs = (files("batchspec_conf") / "drafter").iterdir()
    blocks = [yaml.safe_load(file.read_text()) for file in configs if file.name.endswith(".yaml")]
    return dict(sorted((block["kind"], frozenset(block)) for block in blocks))


@dataclass(frozen=True, kw_only=True)
class DrafterOptions:
    kind: str = "suffix"
    name: Any = None  # a Hub name, a folder, or a transformers model in memory
    tokens: int | Auto = "auto"
    top_k: int = 1
    depth: int | Auto = "auto"
    suffix: bool = False

    def __post_init__(self) -> None:
        takes = _drafter_keys()
        check_choice("drafter", self.kind, tuple(takes))
        check_whole("drafter.tokens", self.tokens, 1, MAX_DRAFTS, "auto")
        check_whole("drafter.top_k", self.top_k, 1, _MAX_TOP_K)
        check_whole("drafter.depth", self.depth, 1, MAX_DRAFTS, "auto")
        check_flag("drafter.suffix", self.suffix)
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
    drafts: int  # the length of the chains that are trained and measured
    minutes: float

    @classmethod
    def of(cls, kind: str, tokens: Any, minutes: Any) -> "TrainOptions":
        if kind not in ("eagle", "glide"):
            raise BatchspecError(f"job=train_drafter trains drafter=eagle or glide, not {kind}")
        check_whole("drafter.tokens", tokens, 1, 16, "auto")
        minutes = 10 if minutes is None else minutes
        if type(minutes) not in (int, float) or not 0 < minutes < math.inf:
            raise BatchspecError(f"train.minutes must be a number above 0, not {minutes!r}")
        return cls(kind, 4 if tokens == "auto" else tokens, minutes)


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    index: int | None = None
    count: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        check_whole("shard.index", self.index, 0, MAX_SHARDS - 1, None)
        check_whole("shard.count", self.count, 1, MAX_SHARDS, None)
        check_whole("shard.offset", self.offset, -MAX_SHARDS, MAX_SHARDS)
