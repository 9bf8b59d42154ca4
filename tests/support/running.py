"""Runs the command line on a tiny model, in the current folder, and reads what it wrote."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.__main__ import main


def write_prompts(path="in.parquet", count=12, first=0, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    ids = range(first, first + count)
    pq.write_table(pa.table({"id": ids, "prompt": [f"row {i}" for i in ids]}), path, **options)


def read_rows(out="out"):
    parts = sorted(Path(out, "data").iterdir())
    rows = [row for part in parts for row in pq.read_table(part).to_pylist()]
    return sorted(rows, key=lambda row: (row["row_index"], row["sample_index"]))


def texts(out="out"):
    return [(row["row_index"], row["sample_index"], row["completion"]) for row in read_rows(out)]


class Jobs:
    def __init__(self, model, capsys):
        self.model, self._capsys = model, capsys

    def arguments(self, *overrides):
        has_source = any("input.dataset" in o or "input.rows" in o for o in overrides)
        source = [] if has_source else ["input.path=in.parquet"]
        small = ["model.dtype=float32", "engine.kv_cache_tokens=2048", "engine.max_requests=8"]
        job = ["job=generate", f"model.name={self.model}", *source, "output.dir=out"]
        return [*job, *small, "sampling.max_tokens=8", *overrides]

    def command(self, *overrides):
        return [sys.executable, "-m", "batchspec", *self.arguments(*overrides)]

    def main(self, *arguments, status=0):
        """Returns what it printed."""
        self._capsys.readouterr()
        returned = main(arguments)
        printed = "".join(self._capsys.readouterr())
        assert returned == status, printed
        return printed

    def run(self, *overrides, status=0):
        return self.main(*self.arguments(*overrides), status=status)
