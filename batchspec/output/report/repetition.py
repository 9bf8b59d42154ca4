"""Counts exact duplicates and loops in a job's texts. DuckDB groups their hashes, on disk."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from tempfile import TemporaryDirectory, gettempdir

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchspec.core.errors import Incomplete
from batchspec.output.report.loops import loop_period

_EXAMPLES = 3
_POSITION_BITS = 40  # A place packs a part's number above a row's position in that part.
# A hash has 128 bits, so two different texts will not share one. It is stored as two numbers, which
# DuckDB groups fastest.
_TABLE = "CREATE TABLE texts (field INT, high BIGINT, low BIGINT, row_index BIGINT, place BIGINT)"
_GROUPS = """
    CREATE OR REPLACE TABLE repeated AS
    SELECT high, low, count(*) AS copies, min(place) AS place FROM texts WHERE field = {field}
    GROUP BY high, low HAVING copies > 1
"""
_WITHIN_ROWS = """
    SELECT coalesce(sum(extra), 0) FROM (
        SELECT count(*) - 1 AS extra FROM texts WHERE field = {field} GROUP BY high, low, row_index
    )
"""


@dataclass(frozen=True)
class TextPlace:
    part: int  # the part's number in the order of the survey
    position: int
    hash: bytes  # A row may hold several texts in one field.


@dataclass(frozen=True)
class Repeats:
    duplicates: int  # the texts that equal an earlier one
    within_rows: int  # those duplicates that equal an earlier text from the same input row
    commonest: list[tuple[int, TextPlace]]  # each with its number of copies
    loops: int
    looping: list[TextPlace]


def text_hash(text: bytes) -> bytes:
    return blake2b(text, digest_size=16).digest()


class Repetition:
    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self._database = database
        self._numbers: dict[str, int] = {}
        self._loops, self._looping = Counter[str](), defaultdict[str, list[TextPlace]](list)
        database.sql(_TABLE)

    def add(
        self,
        field: str,
        texts: pa.Array,
        row_indices: NDArray[np.int64],
        part: int,
        positions: NDArray[np.int64],
    ) -> None:
        """Takes texts, which may be null, each with its row's index and position in the part."""
        present = np.flatnonzero(texts.is_valid())
        contents = texts.drop_null().cast(pa.large_binary()).to_pylist()
        hashes, positions = list(map(text_hash, contents)), positions[present]
        for i, content in enumerate(contents):
            if loop_period(content):
                self._loops[field] += 1
                shown = self._looping[field]
                if len(shown) < _EXAMPLES and all(other.hash != hashes[i] for other in shown):
                    shown.append(TextPlace(part, int(positions[i]), hashes[i]))
        numbers = np.full(len(present), self._numbers.setdefault(field, len(self._numbers)))
        halves = np.frombuffer(b"".join(hashes), np.int64).reshape(-1, 2).T
        columns = [numbers, *halves, row_indices[present], (part << _POSITION_BITS) + positions]
        self._database.from_arrow(pa.table(columns, names=list("abcde"))).insert_into("texts")

    def repeats(self, field: str) -> Repeats:
        sql, number = self._database.sql, self._numbers[field]
        sql(_GROUPS.format(field=number))
        ((duplicates,),) = sql("SELECT coalesce(sum(copies - 1), 0) FROM repeated").fetchall()
        within = sql(_WITHIN_ROWS.format(field=number)).fetchall()[0][0] if duplicates else 0
        groups = sql(f"FROM repeated ORDER BY copies DESC, high LIMIT {_EXAMPLES}").fetchall()
        commonest = []
        for high, low, copies, place in groups:
            part, position = divmod(place, 2**_POSITION_BITS)
            commonest.append((copies, TextPlace(part, position, np.array([high, low]).tobytes())))
        return Repeats(duplicates, within, commonest, self._loops[field], self._looping[field])


@contextmanager
def scratch_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A database that moves to a temporary folder whatever exceeds its limit on memory."""
    with TemporaryDirectory(prefix="batchspec-report-") as folder:
        config = {"threads": "1", "memory_limit": "256MB", "temp_directory": folder}
        try:
            with closing(duckdb.connect(config={**config})) as database:
                database.sql("SET enable_progress_bar = false")
                yield database
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise Incomplete(f"cannot count duplicates in {gettempdir()}: {error}") from error
