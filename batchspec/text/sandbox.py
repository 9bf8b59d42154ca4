"""The Jinja in which prompt templates run. It shows a row's data, and none of Python's objects."""

import json
import random
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from numbers import Number
from typing import Any
from uuid import UUID

from jinja2 import StrictUndefined, Template, Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# The context holds the row's `RowRandom` under this key, which no template can spell as a name.
RANDOM = "batchspec random"
_SCALARS = Number | date | time | timedelta | UUID
# These filters call `str` on their input.
_TEXT_FILTERS = (
    *("string", "upper", "lower", "title", "capitalize", "trim", "replace", "center", "safe"),
    *("striptags", "escape", "e", "forceescape", "wordcount", "urlize", "truncate", "indent"),
)


class RowRandom:
    """A row's source of random choices. It is seeded on first use, since few templates draw."""

    def __init__(self, seed: int, row_index: int) -> None:
        self._key = f"{seed},{row_index}"
        self._generator: random.Random | None = None

    def choice(self, items: Iterable[Any]) -> Any:
        self._generator = self._generator or random.Random(self._key)
        items = list(items)
        # Python promises the same sequence across its versions only for `random`, not `choice`.
        return items[int(self._generator.random() * len(items))]


def compile_template(source: str, version: int) -> Template:
    """`version` is that of `PromptOptions`. Version 1 has Jinja's own lookups and printing."""
    if version == 1:
        return _FIRST_JINJA.from_string(source)
    tree = _Rewriter().visit(JINJA.parse(source))
    return JINJA.from_string(tree.set_environment(JINJA).set_lineno(1))


def _refuse_null(value: object) -> object:
    if value is None:  # Jinja would write "None" into the prompt.
        raise ValueError("a value that it prints is null")
    return value


def _text(value: Any) -> str:
    """The text that a value prints as. Lists and objects print as JSON."""
    if isinstance(_refuse_null(value), str | Undefined | _SCALARS):
        return str(value)  # An undefined value raises its own error here.
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping | list | tuple):
        return _to_json(value)
    advice = "; add `| join` or `| list`" if isinstance(value, Iterable) else ""
    raise ValueError(f"it prints a {type(value).__name__}, which is not the row's data{advice}")


def _to_json(
    value: object,
    indent: int | None = None,
    ensure_ascii: bool = False,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Like the filter in chat templates, this keeps the keys' order and escapes no HTML."""
    return json.dumps(
        value,
        indent=indent,
        ensure_ascii=ensure_ascii,
        separators=separators,
        sort_keys=sort_keys,
        default=_text,
    )


def _formattable(value: object) -> object:
    """Numbers and dates stay as they are, since a format such as `.2f` needs them."""
    return value if isinstance(value, _SCALARS) else _text(value)


def _percent(form: str, values: object) -> str:
    if isinstance(values, Mapping) and "%(" in form:
        return form % {key: _formattable(value) for key, value in values.items()}
    return form % tuple(map(_formattable, values if isinstance(values, tuple) else [values]))


@pass_context
def _random(context: Context, items: Iterable[Any]) -> Any:
    return context[RANDOM].choice(items)


class _DataEnvironment(ImmutableSandboxedEnvironment):
    """Here `a.b` and `a["b"]` never give a method, so `order.items` is the field or undefined."""

    intercepted_binops = frozenset({"%"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_text)
        self.globals["lipsum"] = self.undefined("lipsum would give other text in each run")
        self.filters |= {
            "tojson": _to_json,
            "pprint": lambda value: _to_json(value, indent=2),
            "random": _random,
            "join": self._join,
            "format": lambda form, *values, **named: _percent(_text(form), named or values),
            "_text": _text,
            "_formattable": _formattable,
            "_method": super().getattr,
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        if callable(value) and not isinstance(value, Undefined):
            return self.undefined(obj=obj, name=argument)
        return value

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _percent(left, right) if isinstance(left, str) else left % right

    def _join(self, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        """The parameters have the names that Jinja's filter gives them."""
        for key in () if attribute is None else str(attribute).split("."):
            items = [self.getitem(item, int(key) if key.isdigit() else key) for item in items]
        return _text(d).join(map(_text, items))


class _Rewriter(NodeTransformer):
    """Sends what Jinja would pass to `str` through `_text`, and lets methods be called."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_filtered(operand, "_text") for operand in node.nodes]
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name in _TEXT_FILTERS and node.node is not None:
            node.node = _filtered(node.node, "_text")
        if node.name == "replace":
            node.args[:2] = [_filtered(argument, "_text") for argument in node.args[:2]]
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(callee := node.node, nodes.Getattr):
            node.node = _filtered(callee.node, "_method", nodes.Const(callee.attr))
            if callee.attr == "format":
                node.args = [_filtered(argument, "_formattable") for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _filtered(keyword.value, "_formattable")
        return node


def _filtered(value: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)


JINJA = _DataEnvironment()
_FIRST_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_null)
_FIRST_JINJA.filters["random"] = _random
