"""Writes the folders in format_2/ with today's code. Run it only while that format is unreleased.

    PYTHONPATH=tests/support python tests/job/released/write_format_2.py

Every job uses the model of format_1, and has two shards.

    finished, interrupted   job.yaml, after and before its second shard
    recipe                  recipe.yaml, over a partitioned input
    partly_scored           the scores of the rows that `finished` had after its first shard
    scored                  scored.yaml, which keeps those rows and scores the rest
    learned                 learned.yaml, with the head that its first shard trained
    export, export.parquet  two exports of `finished`
"""

import os
import shutil
import tempfile
from pathlib import Path

import hurried
from batchspec.__main__ import main
from batchspec.learning import learner

HERE = Path(__file__).resolve().parent
FOLDERS = ("finished", "interrupted", "recipe", "partly_scored", "scored", "learned", "export")


def run(*arguments):
    assert main(arguments) == 0


def run_jobs():
    run("job=job.yaml", "output.dir=finished", "shard.index=0")
    shutil.copytree("finished", "interrupted")
    alone = ["shard.count=1", "~output.keep_from", "~output.redo"]
    run("job=scored.yaml", "output.dir=partly_scored", *alone)
    run("job=job.yaml", "output.dir=finished", "shard.index=1")
    hurried.hurry(updates=60)
    learner._SLICE_SECONDS = 1000  # The training ends before the shard does.
    for job in ("recipe", "scored", "learned"):
        for shard in range(2):
            run(f"job={job}.yaml", f"shard.index={shard}")
    for path in ("export", "export.parquet"):
        where = [f"export.path={path}", "export.format=parquet"]
        run("job=export", "output.dir=finished", *where, "export.columns=[order,completion]")


def write():
    stored, temporary = HERE / "format_2", shutil.ignore_patterns("logs", "staging")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        written = shutil.ignore_patterns(*FOLDERS, "export.parquet")
        shutil.copytree(stored, ".", ignore=written, dirs_exist_ok=True)
        shutil.copytree(HERE / "format_1" / "model", "model")
        run_jobs()
        for name in FOLDERS:
            shutil.rmtree(stored / name, ignore_errors=True)
            shutil.copytree(name, stored / name, ignore=temporary)
        shutil.copy("export.parquet", stored)


if __name__ == "__main__":
    write()
