"""How tokens are drawn and when a completion ends."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from batchspec.errors import BatchspecError
from batchspec.options import check_flag

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_GREEDY_BELOW = 1e-5  # colder noise would vanish in the rounding of the logits

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x <= 1e6, "a number from 0 (greedy) to 1e6"),
    "top_k": (Integral, lambda x: -1 <= x < 2**31, "a whole number; 0 or -1 turns it off"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "max_tokens": (Integral, lambda x: x >= 1, "a whole number, at least 1"),
    "n": (Integral, lambda x: 1 <= x < 2**31, "a whole number, at least 1"),
    "seed": (Integral, lambda x: abs(x) < math.inf, "a whole number"),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling settings, with vLLM's names and meanings.

    `temperature`, `top_k`, `top_p` and `min_p`, when None, come from the model's generation
    config, and are neutral where it is silent.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    max_tokens: int = 1024
    n: int = 1
    seed: int = 0
    stop: str | Sequence[str] | None = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (kind, holds, wanted) in _RULES.items():
            value = getattr(self, name)
            if value is None and name in NEUTRAL:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise BatchspecError(f"sampling.{name} must be {wanted}, not {value!r}")
        check_flag("sampling.ignore_eos", self.ignore_eos)
        stop = [self.stop] if isinstance(self.stop, str) else [] if self.stop is None else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(s, str) and s for s in stop):
            raise BatchspecError(
                f"sampling.stop must be a non-empty string or a list of them, not {self.stop!r}"
            )
        object.__setattr__(self, "stop", tuple(stop))


def with_defaults(sampling: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """`sampling` with no setting left unset."""
    filled: dict[str, Any] = {}
    for name, neutral in NEUTRAL.items():
        choices = (getattr(sampling, name), generation_config.get(name), neutral)
        filled[name] = next(value for value in choices if value is not None)
    return replace(sampling, **filled)


def kernel_settings(sampling: Sampling) -> tuple[float, float, float, float]:
    """Temperature, top-k, top-p and min-p as the sampler takes them. None may be unset."""
    temperature, top_k, top_p, min_p = (float(getattr(sampling, name)) for name in NEUTRAL)
    return (temperature * (temperature >= _GREEDY_BELOW), max(top_k, 0), top_p, min_p)


def noise_key(seed: int, row_index: int, sample_index: int) -> int:
    """A signed 64-bit key. It is a hash because sums of the three would collide across rows."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, row_index, sample_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
