"""From an input row to its prompt, through the user's Jinja template over the columns."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

import pyarrow as pa
from jinja2 import TemplateSyntaxError, meta, nodes

from batchspec.core.errors import BatchspecError, RowError
from batchspec.inputs.cells import cell_values, column_values
from batchspec.inputs.columns import find_column, normalize_name
from batchspec.text.sandbox import JINJA, RANDOM, RowRandom, compile_template

log = logging.getLogger(__name__)

INDICES = ("row_index", "sample_index")  # A column with one of these names takes precedence.


def template_columns(template: str) -> list[str]:
    """The columns that a template names, directly or through `row`."""
    return sorted(_names(template) - {"row", *INDICES} | _row_keys(template))


class TemplatePrompts:
    """Renders a prompt for each row. The row's values are data, and are never evaluated."""

    def __init__(self, template: str, schema: pa.Schema, seed: int, version: int) -> None:
        names = _names(template)
        self._template = compile_template(template, version)
        self._seed = seed
        self._values = column_values if version == 1 else partial(cell_values, null_fields=True)
        _check_braces(template, schema.names or INDICES, is_jinja=bool(names))
        names |= JINJA.globals.keys() & set(schema.names)  # a column may be called `range`
        if not names and schema.names:
            log.warning("the prompt template names no column, so every row has the same prompt")
        self._indices = names.intersection(INDICES) - set(map(normalize_name, schema.names))
        self.per_sample = "sample_index" in self._indices
        names -= self._indices
        self._whole_row = "row" in names and "row" not in schema.names
        if self._whole_row:
            names = names - {"row"} | set(schema.names) | _row_keys(template)
        self._columns = {
            n: find_column(n, schema.names, "the prompt template") for n in sorted(names)
        }

    def of(
        self, batch: pa.RecordBatch, row_indices: Sequence[int], samples: Sequence[int] = ()
    ) -> list[str | RowError]:
        columns = {name: self._values(batch[column]) for name, column in self._columns.items()}
        return [
            self._render({name: values[i] for name, values in columns.items()}, place)
            for i, place in enumerate(zip_longest(row_indices, samples, fillvalue=0))
        ]

    def _render(self, row: dict[str, object], place: tuple[int, int]) -> str | RowError:
        for value in row.values():
            if isinstance(value, RowError):
                return value
        names = row | {"row": row} if self._whole_row else row
        names = names | {name: place[INDICES.index(name)] for name in self._indices}
        try:
            return self._template.render(names | {RANDOM: RowRandom(self._seed, place[0])})
        # The template is the user's own program, and may raise anything.
        except Exception as error:
            return RowError(f"template_error: {error}")


def _names(template: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(JINJA.parse(template))
    except TemplateSyntaxError as error:
        spaced = re.search(r"\{\{\s*(\w+( \w+)+)\s*\}\}", template)
        hint = f'. For a column with spaces, write {{{{ row["{spaced[1]}"] }}}}' if spaced else ""
        raise BatchspecError(f"the prompt template, line {error.lineno}: {error}{hint}") from None


def _row_keys(template: str) -> set[str]:
    """The names in `row["a name"]` and `row.name`."""
    keys = set()
    for node in JINJA.parse(template).find_all((nodes.Getitem, nodes.Getattr)):
        assert isinstance(node, nodes.Getitem | nodes.Getattr)
        if isinstance(node.node, nodes.Name) and node.node.name == "row":
            if isinstance(node, nodes.Getattr):
                keys |= {node.attr} - set(dir(dict))
            elif isinstance(node.arg, nodes.Const):
                keys.add(str(node.arg.value))
    return keys if "row" in _names(template) else set()


def _check_braces(template: str, columns: Sequence[str], is_jinja: bool) -> None:
    text = "".join(value for _, kind, value in JINJA.lex(template) if kind == "data")
    for name in (name for name in columns if f"{{{name}}}" in text):
        message = f"the prompt template is Jinja: write {{{{ {name} }}}}, not {{{name}}}"
        if not is_jinja:
            raise BatchspecError(message)
        log.warning("%s, unless you mean that text", message)
