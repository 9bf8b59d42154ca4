"""Validated groups of settings, shared by the command line and the API."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from batchspec.errors import BatchspecError

Auto = Literal["auto"]
DTYPES = ("auto", "bfloat16", "float16", "float32")
DRAFTERS = ("none", "suffix", "model")
MAX_ROWS = 10**15
MAX_SHARDS = 100_000
MAX_DRAFTS = 63  # a draft's ancestors are the bits of a non-negative int64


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
class ModelOptions:
    name: str
    revision: str | None = None
    dtype: str = "auto"

    def __post_init__(self) -> None:
        if not self.name:
            raise BatchspecError("model.name is not set: give a Hub name or a folder")
        check_choice("model.dtype", self.dtype, DTYPES)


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


@dataclass(frozen=True, kw_only=True)
class DrafterOptions:
    kind: str = "suffix"
    name: Any = None  # a Hub name, a folder, or a transformers model in memory
    tokens: int | Auto = "auto"

    def __post_init__(self) -> None:
        check_choice("drafter", self.kind, DRAFTERS)
        check_whole("drafter.tokens", self.tokens, 1, MAX_DRAFTS, "auto")
        if self.kind == "model" and self.name is None:
            raise BatchspecError("drafter=model needs the draft model: set drafter.name")
        if self.kind != "model" and self.name is not None:
            raise BatchspecError(f"drafter={self.kind} takes no drafter.name; use drafter=model")
        if self.kind == "none" and self.tokens != "auto":
            raise BatchspecError("drafter=none takes no drafter.tokens")


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    index: int | None = None
    count: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        check_whole("shard.index", self.index, 0, MAX_SHARDS - 1, None)
        check_whole("shard.count", self.count, 1, MAX_SHARDS, None)
        check_whole("shard.offset", self.offset, -MAX_SHARDS, MAX_SHARDS)
