"""How tokens are drawn and when a completion ends."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any

from batchspec.core.errors import BatchspecError
from batchspec.core.schema import NON_EMPTY, Flag, Rule, Syntax, number, tuple_of, validate, whole

_FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NEUTRAL = _FILTERS | {"repetition_penalty": 1.0}  # A generation config may set these.
# These settings ask for structured output. The value of the one that is set is called a structure.
STRUCTURES = ("json_schema", "regex", "choices")
_GREEDY_BELOW = 1e-5  # At a lower temperature, the noise would vanish in the logits' rounding.
_LEAST_TOP_P = 1e-30  # A smaller top_p could round to 0 in float32, and keep no token.


def _token_id(key: object) -> object:
    """JSON has only text keys, so a token id may arrive as its digits."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _schema_text(given: object) -> str:
    """A schema is stored as text, because the model writes the properties in the schema's order."""
    is_text = isinstance(given, str) and given.lstrip().startswith("{")
    where, schema = "sampling.json_schema", given
    try:
        if isinstance(given, str) and is_text:
            schema = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            where += f"={os.fspath(given)}"
            schema = json.loads(Path(given).read_bytes())
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):  # a pydantic model
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise TypeError(f"a schema is a JSON object, not {schema!r}")
        return json.dumps(dict(schema), allow_nan=False)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise BatchspecError(f"cannot read {where}: {error}") from None


_TEMPERATURE = number("a number from 0 (greedy) to 1e6", ge=0, le=1e6)
_TOP_K = number("a whole number; 0 or -1 turns it off", Integral, ge=-1, lt=2**31)
_REPETITION_PENALTY = number("from 1e-6 to 1e6; 1 turns it off", ge=1e-6, le=1e6)
_LOGIT_OFFSET = number("a number from -1e6 to 1e6", ge=-1e6, le=1e6)
_TOKEN = replace(whole(0), after=int)
_STOP = tuple_of("a non-empty string or a list of them", NON_EMPTY, single=str, many=Sequence)
_STOP_IDS = tuple_of("a list of token ids", _TOKEN, single=Integral, limits={"max_length": 512})
_CHOICES = tuple_of("a list of non-empty strings", NON_EMPTY, limits={"min_length": 1})
_LOGIT_BIAS = Rule(
    "a mapping of token ids to numbers from -1e6 to 1e6",
    dict,
    {"max_length": 1024},
    items=(replace(_TOKEN, before=_token_id), replace(_LOGIT_OFFSET, after=float)),
    before=lambda given: dict(given) if isinstance(given, Mapping) else given,
    after=lambda biases: biases or None,
)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling settings, with vLLM's names and meanings.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, when None, come from the
    model's generation config, and are neutral where it is silent. `json_schema` is a mapping, JSON
    text, a file's path or a pydantic model, and is kept as JSON text.
    """

    temperature: Annotated[float | None, _TEMPERATURE] = None
    top_k: Annotated[int | None, _TOP_K] = None
    top_p: Annotated[float | None, number("above 0 and at most 1", gt=0, le=1)] = None
    min_p: Annotated[float | None, number("from 0 to 1", ge=0, le=1)] = None
    max_tokens: Annotated[int, whole(1)] = 1024
    n: Annotated[int, whole(1, 2**31 - 1)] = 1
    seed: Annotated[int, number("a whole number", Integral)] = 0
    stop: Annotated[str | Sequence[str] | None, _STOP, Syntax.VERBATIM] = ()
    ignore_eos: Flag = False
    min_tokens: Annotated[int, whole(0, 2**30 - 1)] = 0
    stop_token_ids: Annotated[Sequence[int] | None, _STOP_IDS] = ()
    repetition_penalty: Annotated[float | None, _REPETITION_PENALTY] = None
    presence_penalty: Annotated[float, _LOGIT_OFFSET] = 0.0
    frequency_penalty: Annotated[float, _LOGIT_OFFSET] = 0.0
    logit_bias: Annotated[
        Mapping[int, float] | Mapping[str, float] | None, _LOGIT_BIAS, Syntax.MAPPING
    ] = field(default=None, hash=False)
    json_schema: Mapping[str, Any] | str | os.PathLike[str] | None = None
    regex: Annotated[str | None, NON_EMPTY, Syntax.REGEX] = None
    choices: Annotated[Sequence[str] | None, _CHOICES, Syntax.TEXT_LIST] = None
    skip_special_tokens: Flag = True
    max_thinking_tokens: Annotated[int | None, whole(1)] = None

    def __post_init__(self) -> None:
        validate(self, "sampling")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
        if self.min_tokens > self.max_tokens:
            raise BatchspecError(
                f"sampling.min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}"
            )
        if (self.max_thinking_tokens or 0) >= self.max_tokens:
            raise BatchspecError(
                f"sampling.max_thinking_tokens={self.max_thinking_tokens} leaves no room for an "
                f"answer within max_tokens={self.max_tokens}"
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
            from batchspec.core.structured_outputs import grammar_of  # It loads llguidance.

            grammar_of(*structure)


def structure_of(sampling: Sampling) -> tuple[str, Any] | None:
    """Returns the name and value of the structured-output setting, if one is set."""
    given = ((name, getattr(sampling, name)) for name in STRUCTURES)
    return next(((name, value) for name, value in given if value is not None), None)


def with_defaults(sampling: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """Fills each unset setting from the generation config, or else with its neutral value."""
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
    """Returns temperature, top-k, top-p and min-p for the sampler. All four must be set."""
    temperature, top_k, top_p, min_p = (float(getattr(sampling, name)) for name in _FILTERS)
    return (
        temperature * (temperature >= _GREEDY_BELOW),
        max(top_k, 0),
        max(top_p, _LEAST_TOP_P),
        min_p,
    )


def noise_key(seed: int, row_index: int, sample_index: int, call: bytes = b"") -> int:
    """Returns the signed 64-bit seed of one sample's noise.

    It is a hash, since a sum such as `seed + row_index` would give different samples one seed.
    """
    text = b"%d,%d,%d" % (seed, row_index, sample_index)
    digest = hashlib.blake2b(text, digest_size=8, key=call).digest()
    return int.from_bytes(digest, "little", signed=True)
