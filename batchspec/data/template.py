"""From an input row to its prompt: a column, or a Jinja template over the columns."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchspec.data.chat_template import check_recordable, template_arguments
from batchspec.data.columns import folded
from batchspec.data.truncation import SIDES
from batchspec.errors import BatchspecError, RowError
from batchspec.options import check_choice, check_flag, check_whole

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    truncate: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise BatchspecError("set prompt.column or a template, not both")
        if self.column is None and self.template is None:
            object.__setattr__(self, "column", "prompt")
        for name in ("chat", "add_special_tokens"):
            if getattr(self, name) is not None:
                check_flag(f"prompt.{name}", getattr(self, name))
        check_flag("prompt.continue_final_message", self.continue_final_message)
        arguments = template_arguments(self.chat_template_kwargs, "prompt.chat_template_kwargs")
        check_recordable(arguments, "prompt.chat_template_kwargs")
        object.__setattr__(self, "chat_template_kwargs", arguments or None)
        if self.continue_final_message and self.template is not None:
            raise BatchspecError(
                "prompt.continue_final_message needs a column of messages, and prompt.template "
                "writes one user message"
            )
        if self.truncate is not None:
            check_choice("prompt.truncate", self.truncate, SIDES)
        elif self.max_tokens is not None:
            raise BatchspecError(
                "prompt.max_tokens is the length to truncate to: set prompt.truncate"
            )
        check_whole("prompt.max_tokens", self.max_tokens, 2, 2**31 - 1, None)
        if self.template is not None:
            _names(self.template)

    @property
    def columns(self) -> list[str]:
        """Those that the prompt names."""
        return (
            [str(self.column)]
            if self.template is None
            else sorted(_names(self.template) - {"row"} | _row_keys(self.template))
        )


class RowPrompts:
    """A row's values are data to the template. They are never evaluated."""

    def __init__(self, options: PromptOptions, schema: pa.Schema) -> None:
        self._template = None
        if options.template is None:
            column = find_column(str(options.column), schema.names, "prompt.column")
            _check_prompt_type(schema.field(column))
            self._columns = {"prompt": column}
            return
        self._template, names = _JINJA.from_string(options.template), _names(options.template)
        _check_braces(options.template, schema.names, is_jinja=bool(names))
        names |= _JINJA.globals.keys() & set(schema.names)  # a column may be called `range`
        self._whole_row = "row" in names and "row" not in schema.names
        if self._whole_row:
            names = names - {"row"} | set(schema.names) | _row_keys(options.template)
        self._columns = {
            n: find_column(n, schema.names, "the prompt template") for n in sorted(names)
        }

    def of(self, batch: pa.RecordBatch) -> list[object]:
        """One prompt, or one RowError, for each row."""
        columns = {name: column_values(batch[column]) for name, column in self._columns.items()}
        if self._template is None:
            return columns["prompt"]
        rows = ({name: values[i] for name, values in columns.items()} for i in range(len(batch)))
        return [self._render(row) for row in rows]

    def _render(self, row: dict[str, object]) -> str | RowError:
        assert self._template is not None
        for value in row.values():
            if isinstance(value, RowError):
                return value
        try:
            return self._template.render(row | {"row": row} if self._whole_row else row)
        except Exception as error:  # the template is the user's own program
            return RowError(f"template_error: {error}")


def find_column(name: str, columns: Sequence[str], user: str) -> str:
    """The column called `name`, in any letter case if that leaves no doubt."""
    similar = [c for c in columns if folded(c) == folded(name)]
    if name in columns or len(similar) == 1:
        return name if name in columns else similar[0]
    if similar:
        raise BatchspecError(f"{user} names {name!r}, which could be any of the columns {similar}")
    is_batch = {"custom_id", "body"} <= set(columns)
    hint = ". For an OpenAI batch file, set input.format=openai" * is_batch
    raise BatchspecError(
        f"{user} names {name!r}, but the input's columns are {list(columns)}{hint}"
    )


def _check_prompt_type(field: pa.Field) -> None:
    kind = field.type
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        raise BatchspecError(
            f"the column {field.name!r} holds {kind}, not text, messages or token ids; "
            "prompt.template can turn it into text"
        )


def _refuse_null(value: object) -> object:
    if value is None:  # Jinja would write "None" into the prompt
        raise ValueError("a value that it prints is null")
    return value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_null)


def _names(template: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(_JINJA.parse(template))
    except TemplateSyntaxError as error:
        raise BatchspecError(f"the prompt template, line {error.lineno}: {error}") from None


def _row_keys(template: str) -> set[str]:
    """The names in `row["a name"]` and `row.name`."""
    keys = set()
    for node in _JINJA.parse(template).find_all((nodes.Getitem, nodes.Getattr)):
        assert isinstance(node, nodes.Getitem | nodes.Getattr)
        if isinstance(node.node, nodes.Name) and node.node.name == "row":
            if isinstance(node, nodes.Getattr):
                keys |= {node.attr} - set(dir(dict))
            elif isinstance(node.arg, nodes.Const):
                keys.add(str(node.arg.value))
    return keys if "row" in _names(template) else set()


def _check_braces(template: str, columns: Sequence[str], is_jinja: bool) -> None:
    text = "".join(value for _, kind, value in _JINJA.lex(template) if kind == "data")
    for name in (name for name in columns if f"{{{name}}}" in text):
        message = f"the prompt template is Jinja: write {{{{ {name} }}}}, not {{{name}}}"
        if not is_jinja:
            raise BatchspecError(message)
        log.warning("%s, unless you mean that text", message)


def column_values(column: pa.Array) -> list[object]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:  # invalid UTF-8, or a date that Python lacks
        if len(column) == 1:
            return [RowError(f"bad_row: {error}")]
        return [value for i in range(len(column)) for value in column_values(column.slice(i, 1))]
