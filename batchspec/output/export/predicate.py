"""`export.where`: one SQL condition on a row, evaluated by DuckDB."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from batchspec.core.errors import BatchspecError
from batchspec.core.retry import one_line

# DuckDB sees only the batches that it is handed: no file, URL, extension or Python variable. The
# time zone is fixed, so that a condition chooses the same rows on every machine.
_CONFINEMENT = """
    SET autoinstall_known_extensions = false; SET autoload_known_extensions = false;
    SET python_enable_replacements = false; SET enable_external_access = false;
    SET TimeZone = 'UTC'; SET lock_configuration = true;
"""
# These classes of expression reach beyond one row's named columns.
_REFUSED = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "POSITIONAL_REFERENCE": "a column's number",
    "PARAMETER": "a parameter",
}
_EXAMPLE = "like finish_reason = 'stop' AND completion_tokens > 10"


class Predicate:
    """A condition that has been checked against the rows' schema."""

    def __init__(self, text: str, schema: pa.Schema) -> None:
        self._database = duckdb.connect(config={"threads": 1})
        self._database.sql(_CONFINEMENT)
        self._text, self._names = text, schema.names
        with self._errors():
            self._columns = self._named_columns(self._parse())
            # `Schema.empty_table` fails on an extension type within a list or a struct.
            columns = {name: pa.nulls(0, schema.field(name).type) for name in self._columns}
            empty = self._database.from_arrow(pa.table(columns))
            # A WHERE clause refuses aggregates and UNNEST, which would not give a value per row.
            empty.filter(duckdb.SQLExpression(text)).fetchall()
            if (kind := str(empty.select(duckdb.SQLExpression(text)).types[0])) != "BOOLEAN":
                raise BatchspecError(f"export.where must be true or false, not {kind}, {_EXAMPLE}")

    def filter(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The rows for which the condition is true. Only its verdicts come back from DuckDB."""
        with self._errors():
            rows = self._database.from_arrow(pa.table(batch.select(self._columns)))
            verdicts = rows.select(duckdb.SQLExpression(self._text)).to_arrow_table()
        return batch.filter(verdicts.column(0).combine_chunks())

    def _parse(self) -> Any:
        """Returns the condition's syntax tree, if the text is a condition and nothing more."""
        queries = (f"SELECT 1 WHERE {condition}" for condition in (self._text, "true"))
        parse = "SELECT json_serialize_sql(?), json_serialize_sql(?)"
        given, plain = map(json.loads, self._database.execute(parse, [*queries]).fetchall()[0])
        if given.get("error_type") == "parser":
            raise BatchspecError(f"export.where is not valid SQL: {given['error_message']}")
        condition = given.get("statements", [{}])[0].get("node", {}).get("where_clause")
        plain["statements"][0]["node"]["where_clause"] = condition
        if given != plain:
            raise BatchspecError(f"export.where must be one condition and no more, {_EXAMPLE}")
        return condition

    def _named_columns(self, condition: Any) -> list[str]:
        """DuckDB is handed only these columns, since it may not know the others' types."""
        named = {"row_index"}  # A batch with no column would have no rows.
        for node in _nodes(condition):
            if refused := _REFUSED.get(node.get("class", "")):
                raise BatchspecError(
                    f"export.where sees one row at a time, and cannot use {refused}"
                )
            named.update(name.lower() for name in node.get("column_names", ()))
        columns = [name for name in self._names if name.lower() in named]
        for name in named:
            if len(alike := [column for column in columns if column.lower() == name]) > 1:
                raise BatchspecError(f"export.where: SQL cannot tell the columns {alike} apart")
        return columns

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            # DuckDB's further lines suggest columns, but it was handed only a few.
            cause = str(error).partition("\n")[0] or one_line(error)
            if "Referenced column" in cause:
                cause += f" The columns are {self._names}, and SQL puts text in 'single quotes'"
            elif "VARCHAR" in cause:
                cause += ". A CSV file's columns are text; name::DOUBLE reads one as a number"
            raise BatchspecError(f"export.where: {cause}") from error


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _nodes(child)
