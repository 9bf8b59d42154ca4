"""The annotations that make the option dataclasses the schema of all settings.

A field is written as `Annotated[int, whole(1, 16)]`. Its `Rule` says which values pydantic accepts,
and its `Syntax` how the command line and a job file spell them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import Enum, auto
from functools import cache, cached_property
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, Literal, cast, get_args

from batchspec.core.errors import BatchspecError


class Syntax(Enum):
    """The kinds of value that Hydra, OmegaConf or YAML would misread if left to themselves."""

    TEXT = auto()  # The value is a string even if it looks like a number.
    PATH = auto()  # The value is text in which a leading ~ is expanded.
    VERBATIM = auto()  # The value is text in which `${` starts no interpolation.
    REGEX = auto()  # The value is verbatim, and keeps every backslash too.
    TEXT_LIST = auto()  # Each item is a string that keeps every backslash.
    MAPPING = auto()  # The value may be JSON, and `key.entry=value` sets one entry.


@dataclass(frozen=True, eq=False)
class Rule:
    """A pydantic type, and the words that follow "must be" when a value does not fit it.

    The type is built on first use, since importing pydantic would triple the time of
    `import batchspec`. A plain class is only checked with isinstance, so a number is stored as it
    was given, and a manifest that pinned 1 never meets 1.0.
    """

    allowed: str
    kind: Any
    limits: Mapping[str, Any] = field(default_factory=dict)  # These go to pydantic's `Field`.
    items: tuple[Any, ...] = ()  # These rules are the type arguments of a container.
    # `before` converts the given value, `holds` is a further check, and `after` gives what is kept.
    before: Callable[[Any], Any] = lambda given: given
    holds: Callable[[Any], bool] = lambda value: True
    after: Callable[[Any], Any] = lambda value: value
    or_auto: bool = False  # The string `auto` is accepted too.

    @property
    def annotation(self) -> Any:
        from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

        kind = self.kind
        if self.items:
            kind = kind[tuple(getattr(item, "annotation", item) for item in self.items)]
        elif isinstance(kind, type):
            kind = cast(Any, InstanceOf)[kind]
        steps = Field(**self.limits), BeforeValidator(self.before), AfterValidator(self._finish)
        checked: Any = Annotated[kind, *steps]
        return checked | Auto if self.or_auto else checked

    def _finish(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.allowed)
        return self.after(value)

    @cached_property
    def _validator(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self.annotation, config={"strict": True}).validator

    def check(self, key: str, value: Any) -> Any:
        """Returns the form in which `value` is stored, or raises a BatchspecError naming `key`."""
        try:
            return self._validator.validate_python(value)
        except ValueError as refusal:  # pydantic's ValidationError is a ValueError.
            error, given = cast(Any, refusal).errors()[0], repr(value)
        if error["type"] == "too_long":
            raise BatchspecError(f"{key} takes at most {error['ctx']['max_length']} items")
        if self.kind is dict and error["loc"]:  # A long mapping would hide its faulty entry.
            entries = (pair for pair in value.items() if any(x is error["input"] for x in pair))
            given = "{!r} to {!r}".format(*next(entries))
        raise BatchspecError(f"{key} must be {self.allowed}, not {given}")


def number(allowed: str, kind: type = Real, **limits: float | None) -> Rule:
    return Rule(allowed, kind, limits, holds=lambda value: not isinstance(value, bool))


@cache
def whole(least: int, most: int | None = None, *, or_auto: bool = False) -> Rule:
    span = f", at least {least}" if most is None else f" from {least} to {most}"
    rule = number(f"{'auto or ' * or_auto}a whole number{span}", Integral, ge=least, le=most)
    return replace(rule, or_auto=or_auto)


@cache
def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", Literal[choices])


def tuple_of(allowed: str, item: Rule, *, single: Any = (), many: Any = list, **rest: Any) -> Rule:
    """A value of type `many` is taken as a tuple too, and one of type `single` as its only item."""

    def to_tuple(given: Any) -> Any:
        if isinstance(given, single):
            return (given,)
        return tuple(given) if isinstance(given, many) else given

    return Rule(allowed, tuple, items=(item, ...), before=to_tuple, **rest)


def is_unicode(text: str) -> bool:
    """Tells whether the text is free of lone surrogates, which no tokenizer can read."""
    return re.search("[\ud800-\udfff]", text) is None


FLAG = Rule("true or false", bool)
POSITIVE = number("a number above 0", gt=0, lt=math.inf)
NON_EMPTY = Rule("a non-empty string", str, {"min_length": 1}, holds=is_unicode)
Auto = Literal["auto"]
Flag = Annotated[bool, FLAG]
Text = Annotated[str, Syntax.TEXT]
PathText = Annotated[str, Syntax.PATH]


def hint_parts(hint: Any) -> Iterator[Any]:
    """Yields every type and annotation inside a type hint, at any depth."""
    for part in get_args(hint):
        yield part
        yield from hint_parts(part)


@cache
def _rules(cls: Any) -> list[tuple[str, Rule, Any, bool]]:
    return [
        (each.name, part, each.default, NoneType in hint_parts(each.type))
        for each in fields(cls)
        for part in hint_parts(each.type)
        if isinstance(part, Rule)
    ]


def validate(options: Any, section: str) -> None:
    """Checks the fields of a frozen dataclass, and replaces each value with its stored form.

    None leaves an optional field at its default. `section` is the first half of the fields' keys.
    """
    for name, rule, default, optional in _rules(options.__class__):
        value = getattr(options, name)
        if value is None and optional:
            object.__setattr__(options, name, None if default is MISSING else default)
        elif value is not default:
            object.__setattr__(options, name, rule.check(f"{section}.{name}", value))
