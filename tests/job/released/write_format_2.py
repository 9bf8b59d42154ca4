"""Writes format_2/ with the current code. Run it again only while that format is unreleased.

The job uses the model of format_1. `interrupted` is `finished` before shard 1 has run.
"""

import os
import shutil
import tempfile
from pathlib import Path

from batchspec.__main__ import main

HERE = Path(__file__).resolve().parent


def write():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copytree(HERE / "format_1" / "model", "model")
        for name in ("job.yaml", "prompts.jsonl"):
            shutil.copy(HERE / "format_2" / name, name)
        for shard, name in enumerate(("interrupted", "finished")):
            assert main(["job=job.yaml", f"shard.index={shard}"]) == 0
            shutil.rmtree(stored := HERE / "format_2" / name, ignore_errors=True)
            shutil.copytree("out", stored, ignore=shutil.ignore_patterns("logs", ".*"))


if __name__ == "__main__":
    write()
