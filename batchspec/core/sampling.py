"""How tokens are drawn and when a completion ends."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.core.options import check_flag

_FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NEUTRAL = _FILTERS | {"repetition_penalty": 1.0}  # the settings that a model may suggest
STRUCTURES = ("json_schema", "regex", "choices")
_GREEDY_BELOW = 1e-5  # colder noise would vanish in the rounding of the logits
_LEAST_TOP_P = 1e-30  # less would round to 0 in float32, and keep no token
_MOST_BIASES, _MOST_STOP_IDS = 1024, 512

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x <= 1e6, "a number from 0 (greedy) to 1e6"),
    "top_k": (Integral, lambda x: -1 <= x < 2**31, "a whole number; 0 or -1 turns it off"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "max_tokens": (Integral, lambda x: x >= 1, "a whole number, at least 1"),
    "min_tokens": (Integral, lambda x: 0 <= x < 2**30, "a whole number, at least 0"),
    "n": (Integral, lambda x: 1 <= x < 2**31, "a whole number, at least 1"),
    "seed": (Integral, lambda x: abs(x) < math.inf, "a whole number"),
    "repetition_penalty": (Real, lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6; 1 turns it off"),
    "presence_penalty": (Real, lambda x: abs(x) <= 1e6, "a number from -1e6 to 1e6"),
    "frequency_penalty": (Real, lambda x: abs(x) <= 1e6, "a number from -1e6 to 1e6"),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling settings, with vLLM's names and meanings.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, when None, come from the
    model's generation config, and are neutral where it is silent. `json_schema` is a mapping, JSON
    text or a file's path, and is kept as JSON text.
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
    min_tokens: int = 0
    stop_token_ids: Sequence[int] | None = ()
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = field(default=None, hash=False)
    json_schema: Mapping[str, Any] | str | os.PathLike[str] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, (kind, holds, wanted) in _RULES.items():
            value = getattr(self, name)
            if value is None and name in NEUTRAL:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise BatchspecError(f"sampling.{name} must be {wanted}, not {value!r}")
        check_flag("sampling.ignore_eos", self.ignore_eos)
        for name, read in _READERS.items():
            object.__setattr__(self, name, read(getattr(self, name)))
        if self.min_tokens > self.max_tokens:
            raise BatchspecError(
                f"sampling.min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}"
            )
        structures = [name for name in STRUCTURES if getattr(self, name) is not None]
        if len(structures) > 1:
            raise BatchspecError(f"set sampling.{structures[0]} or {structures[1]}, not both")
        for name in ("stop", "stop_token_ids", "ignore_eos", "min_tokens"):
            if structures and getattr(self, name):
                raise BatchspecError(
                    f"sampling.{name} cannot be set with sampling.{structures[0]}, which decides "
                    "where a completion may end"
                )
        if structure := structure_of(self):
            from batchspec.core.structures import grammar_of  # it loads the grammar library

            grammar_of(*structure)


def structure_of(sampling: Sampling) -> tuple[str, Any] | None:
    """The setting that gives the output a structure, and its value."""
    given = ((name, getattr(sampling, name)) for name in STRUCTURES)
    return next(((name, value) for name, value in given if value is not None), None)


def _stop(given: object) -> tuple[str, ...]:
    stop = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(stop, Sequence) or not all(isinstance(s, str) and s for s in stop):
        raise BatchspecError(
            f"sampling.stop must be a non-empty string or a list of them, not {given!r}"
        )
    return tuple(stop)


def _is_token(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _stop_token_ids(given: Any) -> tuple[int, ...]:
    ids = [given] if _is_token(given) else [] if given is None else given
    if not isinstance(ids, list | tuple) or not all(map(_is_token, ids)):
        raise BatchspecError(f"sampling.stop_token_ids must be a list of token ids, not {given!r}")
    if len(ids) > _MOST_STOP_IDS:
        raise BatchspecError(f"sampling.stop_token_ids takes at most {_MOST_STOP_IDS} ids")
    return tuple(map(int, ids))


def _logit_bias(given: object) -> dict[int, float] | None:
    if given is None:
        return None
    wanted = "sampling.logit_bias must map token ids to numbers from -1e6 to 1e6"
    if not isinstance(given, Mapping):
        raise BatchspecError(f"{wanted}, not {given!r}")
    if len(given) > _MOST_BIASES:
        raise BatchspecError(f"sampling.logit_bias takes at most {_MOST_BIASES} tokens")
    biases = {}
    for key, bias in given.items():  # JSON's keys are text
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (_is_token(token) and is_number and abs(bias) <= 1e6):
            raise BatchspecError(f"{wanted}, not {key!r} to {bias!r}")
        biases[int(token)] = float(bias)
    return biases or None


def _json_schema(given: object) -> str | None:
    """As text, because the order of the properties is the order in which they are written."""
    if given is None:
        return None
    is_text = isinstance(given, str) and given.lstrip().startswith("{")
    where, schema = "sampling.json_schema", given
    try:
        if isinstance(given, str) and is_text:
            schema = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            where += f"={os.fspath(given)}"
            schema = json.loads(Path(given).read_bytes())
        if not isinstance(schema, Mapping):
            raise TypeError(f"a schema is a JSON object, not {schema!r}")
        return json.dumps(dict(schema), allow_nan=False)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise BatchspecError(f"cannot read {where}: {error}") from None


def _regex(given: object) -> str | None:
    if given is not None and not (isinstance(given, str) and given):
        raise BatchspecError(f"sampling.regex must be a non-empty string, not {given!r}")
    return given


def _choices(given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    choices = given if isinstance(given, list | tuple) else ()
    if not choices or not all(isinstance(choice, str) and choice for choice in choices):
        raise BatchspecError(f"sampling.choices must be a list of non-empty strings, not {given!r}")
    return tuple(choices)


# Each checks a setting and returns its one stored form, which it also accepts.
_READERS: dict[str, Callable[[Any], object]] = {
    "stop": _stop,
    "stop_token_ids": _stop_token_ids,
    "logit_bias": _logit_bias,
    "json_schema": _json_schema,
    "regex": _regex,
    "choices": _choices,
}


def with_defaults(sampling: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """`sampling` with no setting left unset."""
    filled: dict[str, Any] = {}
    for name, neutral in NEUTRAL.items():
        choices = (getattr(sampling, name), generation_config.get(name), neutral)
        filled[name] = next(value for value in choices if value is not None)
    return replace(sampling, **filled)


def check_token_ids(sampling: Sampling, vocab: int) -> None:
    for name in ("stop_token_ids", "logit_bias"):
        if (highest := max(getattr(sampling, name) or [-1])) >= vocab:
            raise BatchspecError(
                f"sampling.{name} names token {highest}, outside the vocabulary of {vocab}"
            )


def kernel_settings(sampling: Sampling) -> tuple[float, float, float, float]:
    """Temperature, top-k, top-p and min-p as the sampler takes them. None may be unset."""
    temperature, top_k, top_p, min_p = (float(getattr(sampling, name)) for name in _FILTERS)
    return (
        temperature * (temperature >= _GREEDY_BELOW),
        max(top_k, 0),
        max(top_p, _LEAST_TOP_P),
        min_p,
    )


def noise_key(seed: int, row_index: int, sample_index: int) -> int:
    """A signed 64-bit key. It is a hash because sums of the three would collide across rows."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, row_index, sample_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
