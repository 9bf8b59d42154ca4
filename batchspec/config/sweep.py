"""Expands the arguments of `--multirun` into the arguments of each combination."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from batchspec.config.keys import REGEXES, VERBATIM
from batchspec.config.overrides import QUOTED
from batchspec.core.errors import BatchspecError

# A comma separates nothing inside quotes or brackets, or after a backslash.
_TOKEN = re.compile(rf"{QUOTED}|\\.|.", re.DOTALL)
_DEPTH = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


@dataclass(frozen=True)
class Combination:
    arguments: tuple[str, ...]
    swept: tuple[str, ...]  # These arguments differ between the combinations.
    number: int


def combinations(
    arguments: Sequence[str], options: Callable[[str], list[str]]
) -> list[Combination]:
    """The last argument varies fastest. `options` lists a group's options, for `glob`."""
    axes = [_alternatives(argument, options) for argument in arguments]
    swept = [axis != [argument] for axis, argument in zip(axes, arguments, strict=True)]
    return [
        Combination(chosen, tuple(one for one, s in zip(chosen, swept, strict=True) if s), number)
        for number, chosen in enumerate(product(*axes))
    ]


def _alternatives(argument: str, options: Callable[[str], list[str]]) -> list[str]:
    spelled, _, text = argument.partition("=")
    key = spelled.lstrip("+")
    if key.startswith(("~", "-")) or (key == "job" and os.path.isfile(text)):
        return [argument]
    values = list(_split(text))
    if len(values) == 1:
        values = [text] if key in REGEXES else _function_values(key, text, options)
    elif key in VERBATIM | REGEXES and not all(_is_delimited(key, value) for value in values):
        return [argument]  # Prose and patterns have commas of their own.
    if not values or (len(values) > 1 and not all(values)):
        raise BatchspecError(f"the sweep {argument} has an empty value, or none")
    return [f"{spelled}={value}" for value in values] if text else [argument]


def _split(text: str) -> Iterator[str]:
    """Splits at the outer commas. Hydra's parser would respell the values, as 1.10 to 1.1."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += _DEPTH.get(token[0], 0)
        if token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def _is_delimited(key: str, value: str) -> bool:
    form = rf"{QUOTED}|null" if key in REGEXES else rf"{QUOTED}|null|\[.*\]"
    return re.fullmatch(form, value, re.DOTALL) is not None


def _function_values(key: str, text: str, options: Callable[[str], list[str]]) -> list[str]:
    """Expands `range`, `choice`, `glob` and their like. Any other text is one value."""
    if not re.fullmatch(r"\w+\(.*\)", text, re.DOTALL):
        return [text]
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return [text]  # It is refused or read as text later, as it would be without --multirun.
    if isinstance(value := override.value(), Glob):
        return value.filter(options(key.partition("@")[0]))
    if override.is_interval_sweep():
        raise BatchspecError(f"{key}={text} has no list of values; use range(start,stop,step)")
    return list(override.sweep_string_iterator()) if override.is_sweep_override() else [text]
