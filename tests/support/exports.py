"""A finished job whose parts are out of order, and readers of what is exported from it."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.output.folder import OutputFolder

EXPORT = ("job=export", "output.dir=out")
ORDER = [("row_index", "ascending"), ("sample_index", "ascending")]
_made = {}


def shuffled_job(jobs, tmp_path_factory):
    """Puts a job of 30 rows with 2 samples in `out`, and returns its rows in order."""
    if not _made:
        prompts = [None if i == 4 else f"row {i}" for i in range(30)]
        noise = [np.random.default_rng(i).bytes(100).hex() for i in range(30)]
        pq.write_table(pa.table({"id": range(30), "prompt": prompts, "noise": noise}), "in.parquet")
        jobs.run("sampling.n=2", "sampling.max_tokens=2", "sampling.ignore_eos=true")
        _made["rows"] = shuffle_parts()
        _made["folder"] = shutil.move("out", tmp_path_factory.mktemp("job"))
        Path("in.parquet").unlink()
    shutil.copytree(_made["folder"], "out")
    return _made["rows"]


def shuffle_parts():
    """Deals the rows of the one part in `out` to three. Returns the rows in order."""
    folder = OutputFolder(Path("out"))
    (part,) = folder.parts()
    table = pq.ParquetFile(part).read().replace_schema_metadata()
    for number, rows in enumerate(
        np.array_split(np.random.default_rng(0).permutation(len(table)), 3)
    ):
        pq.write_table(table.take(rows), folder.part_path(0, number), row_group_size=7)
    return table.sort_by(ORDER)


def read_export(folder):
    return pa.concat_tables(map(pq.read_table, sorted(Path(folder, "data").iterdir())))


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
