import sys
from pathlib import Path
from textwrap import dedent

import pytest

from running import read_rows, write_prompts

HEADER = """\
import asyncio, random, time
from dataclasses import dataclass
from typing import *
from batchspec import BatchspecError

@dataclass
class Texts:
    texts: list[str]

"""


@pytest.fixture
def recipe(jobs, monkeypatch):
    """Runs `run` of the given source on a few rows, and returns the output's rows."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(source, *overrides, out="out", rows=3, status=0):
        if not Path("in.parquet").exists():
            write_prompts(count=rows)
        if source is not None:
            Path("r.py").write_text(HEADER + dedent(source))
        settings = ["recipe.function=r.py:run", "sampling.ignore_eos=true", f"output.dir={out}"]
        printed = jobs.run(*settings, *overrides, status=status)
        run.printed = printed
        return printed if status else read_rows(out)

    return run
