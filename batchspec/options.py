"""The validated choices of model, engine and drafter, shared by the command line and the API."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from batchspec.errors import BatchspecError

Auto = Literal["auto"]
DTYPES = ("auto", "bfloat16", "float16", "float32")
DRAFTERS = ("none", "suffix", "model")
MAX_DRAFTS = 63  # a draft's ancestors are the bits of a non-negative int64


def check_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BatchspecError(f"{key} must be one of {', '.join(choices)}, not {value!r}")


def _check_count(key: str, value: object, most: int) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value != "auto" and not (whole and 1 <= int(value) <= most):  # type: ignore[call-overload]
        raise BatchspecError(
            f"{key} must be auto or a whole number from 1 to {most}, not {value!r}"
        )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name: str
    revision: str | None = None
    dtype: str = "auto"

    def __post_init__(self) -> None:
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
        _check_count("engine.max_requests", self.max_requests, 16384)
        _check_count("engine.kv_cache_tokens", self.kv_cache_tokens, 2**31 - 1)


@dataclass(frozen=True, kw_only=True)
class DrafterOptions:
    kind: str = "suffix"
    name: Any = None  # a Hub name, a folder, or a transformers model in memory
    tokens: int | Auto = "auto"

    def __post_init__(self) -> None:
        check_choice("drafter", self.kind, DRAFTERS)
        _check_count("drafter.tokens", self.tokens, MAX_DRAFTS)
        if self.kind == "model" and self.name is None:
            raise BatchspecError("drafter=model needs the draft model: set drafter.name")
        if self.kind != "model" and self.name is not None:
            raise BatchspecError(f"drafter={self.kind} takes no drafter.name; use drafter=model")
        if self.kind == "none" and self.tokens != "auto":
            raise BatchspecError("drafter=none takes no drafter.tokens")
