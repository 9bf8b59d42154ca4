"""From an input row to its prompt, through the user's Jinja template over the columns."""

import logging
import re
from collections.abc import Sequence

import pyarrow as pa
from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.columns import column_values, find_column

log = logging.getLogger(__name__)


def template_columns(template: str) -> list[str]:
    """The columns that a template names, directly or through `row`."""
    return sorted(_names(template) - {"row"} | _row_keys(template))


class TemplatePrompts:
    """Renders a prompt for each row. The row's values are data, and are never evaluated."""

    def __init__(self, template: str, schema: pa.Schema) -> None:
        names = _names(template)
        self._template = _JINJA.from_string(template)
        _check_braces(template, schema.names, is_jinja=bool(names))
        names |= _JINJA.globals.keys() & set(schema.names)  # a column may be called `range`
        if not names:
            log.warning("the prompt template names no column, so every row has the same prompt")
        self._whole_row = "row" in names and "row" not in schema.names
        if self._whole_row:
            names = names - {"row"} | set(schema.names) | _row_keys(template)
        self._columns = {
            n: find_column(n, schema.names, "the prompt template") for n in sorted(names)
        }

    def of(self, batch: pa.RecordBatch) -> list[str | RowError]:
        columns = {name: column_values(batch[column]) for name, column in self._columns.items()}
        rows = ({name: values[i] for name, values in columns.items()} for i in range(len(batch)))
        return [self._render(row) for row in rows]

    def _render(self, row: dict[str, object]) -> str | RowError:
        for value in row.values():
            if isinstance(value, RowError):
                return value
        try:
            return self._template.render(row | {"row": row} if self._whole_row else row)
        # The template is the user's own program, and may raise anything.
        except Exception as error:
            return RowError(f"template_error: {error}")


def _refuse_null(value: object) -> object:
    if value is None:  # Jinja would write "None" into the prompt
        raise ValueError("a value that it prints is null")
    return value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_null)


def _names(template: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(_JINJA.parse(template))
    except TemplateSyntaxError as error:
        spaced = re.search(r"\{\{\s*(\w+( \w+)+)\s*\}\}", template)
        hint = f'. For a column with spaces, write {{{{ row["{spaced[1]}"] }}}}' if spaced else ""
        raise BatchspecError(f"the prompt template, line {error.lineno}: {error}{hint}") from None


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
