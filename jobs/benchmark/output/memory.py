"""Measures the peak memory and CPU time of job=export and job=report on a made-up job.

    python jobs/benchmark/output/memory.py [--rows 1000000 10000000] [--only parquet report]

Each command runs in its own process, and gets one JSON line. The job lies in TMPDIR.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.inputs.plan import InputFile, InputPlan
from batchspec.output.folder import OutputFolder
from batchspec.output.schema import OutputColumns

ROOT = Path(__file__).parents[3]
SHARDS, PART_ROWS, GROUP_ROWS = 8, 100_000, 25_000
PROMPT_BYTES, COMPLETION_BYTES = 200, 400  # on average
DISORDER = 4096  # A row finishes up to this many rows late.
COMMANDS = {
    "parquet": ["job=export", "export.format=parquet", "export.where=completion_tokens > 55"],
    "jsonl": ["job=export", "export.format=jsonl", "export.columns=[id,text,completion]"],
    "openai": ["job=export"],
    "report": ["job=report"],
}


def write_job(path: Path, rows: int) -> None:
    """Borrows a real manifest, and fills the parts with random words."""
    rng, inputs = np.random.default_rng(0), pa.schema({"id": pa.int64(), "text": pa.string()})
    real = OutputFolder(ROOT / "tests/job/released/format_2/finished").manifest()
    pinned = real.pinned | {"sampling.n": 1, "shard.count": SHARDS, "prompt.template": "{{ text }}"}
    plan = InputPlan(inputs, (InputFile("in.parquet", 0, rows, ""),))
    folder = OutputFolder(path)
    folder.create()
    manifest = folder.publish_manifest(replace(real, pinned=pinned, input=plan))
    schema = OutputColumns(inputs, False, False).schema
    words = [word for word in (ROOT / "README.md").read_text().split() if word.isalpha()]
    corpus = pa.py_buffer(" ".join(rng.choice(words, PART_ROWS * 200)).encode("ascii", "ignore"))

    def texts(count: int, mean: int) -> pa.Array:
        ends = rng.integers(mean // 2, mean * 3 // 2, count + 1).cumsum() + rng.integers(10**7)
        return pa.StringArray.from_buffers(count, pa.py_buffer(ends.astype(np.int32)), corpus)

    for shard in manifest.shards:
        own = np.array(manifest.rows_of(shard))
        finished = own[np.argsort(own + rng.integers(DISORDER, size=len(own)))]
        for number, start in enumerate(range(0, len(own), PART_ROWS)):
            count = len(indices := finished[start : start + PART_ROWS])
            columns = {
                **dict.fromkeys(schema.names, rng.integers(50, 150, count)),
                **dict.fromkeys(("id", "row_index"), indices),
                "sample_index": np.zeros(count, int),
                "text": texts(count, PROMPT_BYTES),
                "completion": texts(count, COMPLETION_BYTES),
                "finish_reason": ["stop"] * count,
                "error": pa.nulls(count),
                "acceptance_histogram": [[3, 2, 1]] * count,
            }
            part = folder.part_path(shard.index, number)
            pq.write_table(pa.table(columns).cast(schema), part, GROUP_ROWS, compression="zstd")


def measure(name: str, out: Path, rows: int) -> None:
    command = [sys.executable, "-m", "batchspec", *COMMANDS[name], f"output.dir={out}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    seconds, peak = round(usage.ru_utime + usage.ru_stime), round(usage.ru_maxrss / 1024)
    print(
        json.dumps({"command": name, "rows": rows, "cpu_s": seconds, "peak_mib": peak}), flush=True
    )
    shutil.rmtree(out / "export", ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--only", choices=COMMANDS, nargs="+", default=list(COMMANDS))
    arguments = parser.parse_args()
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "out")
            # In a process of its own, since a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, __file__, "--write", out, str(rows)], check=True)
            for name in arguments.only:
                measure(name, out, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_job(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
