"""The annotations that make the option dataclasses the schema of all settings.

A field is written as `Annotated[int, whole(1, 16)]`. Its `Rule` says which values pydantic accepts,
and its `Syntax` how the command line and a job file spell them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, auto
from functools import cache, cached_property
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, Literal, get_args

from batchspec.core.errors import BatchspecError


class Syntax(Enum):
    """The kinds of value that Hydra, OmegaConf or YAML would misread if left to themselves."""

    TEXT = auto()  # The value is a string even if it looks like a number.
    PATH = auto()  # The value is text in which a leading ~ is expanded.
    VERBATIM = auto()  # The value is text in which `${` starts no interpolation.
    REGEX = auto()  # The value is verbatim, and keeps every backslash too.
    TEXT_LIST = auto()  # Each item is a string that keeps every backslash.
    MAPPING = auto()  # The value may be JSON, and `key.entry=value` sets one entry.


@dataclass(frozen=True)
class Rule:
    """A pydantic type, and the words that describe it to the user.

    The type is built on first use, since importing pydantic would triple the time that
    `import batchspec` takes. A class is only checked with isinstance, so that a number is stored as
    it was given: a manifest that pinned 1 never sees 1.0.
    """

    allowed: str  # These words follow "must be" in the error message.
    kind: Any  # This is a class or a Literal; with `items`, it is tuple or dict.
    limits: Mapping[str, Any] = field(default_factory=dict, hash=False)  # `Field` takes these.
    items: tuple[Any, ...] = ()
    before: Callable[[Any], Any] | None = None
    after: Callable[[Any], Any] | None = None
    or_auto: bool = False

    @property
    def annotation(self) -> Any:
        from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

        kind, steps = self.kind, [Field(**self.limits)]
        if self.items:
            kind = kind[tuple(getattr(item, "annotation", item) for item in self.items)]
        elif isinstance(kind, type):
            steps.insert(0, InstanceOf())  # type: ignore[type-arg]
        steps += [BeforeValidator(self.before)] if self.before else []
        steps += [AfterValidator(self.after)] if self.after else []
        checked: Any = Annotated[kind, *steps]
        return checked | Auto if self.or_auto else checked

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self.annotation, config={"strict": True})

    def check(self, key: str, value: Any) -> Any:
        """Returns the form in which `value` is stored, or raises a BatchspecError naming `key`."""
        from pydantic import ValidationError

        try:
            return self._adapter.validate_python(value)
        except ValidationError as refusal:
            raise self._translate(key, value, refusal.errors()[0]) from None

    def _translate(self, key: str, value: Any, error: Mapping[str, Any]) -> BatchspecError:
        if error["type"] == "too_long":
            return BatchspecError(f"{key} takes at most {error['ctx']['max_length']} items")
        given = repr(value)
        if self.kind is dict and error["loc"]:  # A long mapping would hide its faulty entry.
            entries = (pair for pair in value.items() if any(x is error["input"] for x in pair))
            given = "{!r} to {!r}".format(*next(entries))
        return BatchspecError(f"{key} must be {self.allowed}, not {given}")


def refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Python counts true and false as numbers, but a user does not")
    return value


def number(allowed: str, kind: type = Real, **limits: float) -> Rule:
    return Rule(allowed, kind, limits, before=refuse_bool)


@cache
def whole(least: int, most: int | None = None, *, or_auto: bool = False) -> Rule:
    span = f", at least {least}" if most is None else f" from {least} to {most}"
    allowed, limits = f"{'auto or ' * or_auto}a whole number{span}", {"ge": least, "le": most}
    return Rule(allowed, Integral, limits, before=refuse_bool, or_auto=or_auto)


@cache
def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", Literal[choices])


def list_to_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


FLAG = Rule("true or false", bool)
NON_EMPTY = Rule("a non-empty string", str, {"min_length": 1})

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
    """Lists each field that has a rule: its name, rule and default, and whether it may be None."""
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
