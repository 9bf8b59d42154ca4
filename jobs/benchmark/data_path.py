"""Measures everything around the engine: reading, templating, tokenizing, detokenizing, writing.

    python jobs/benchmark/data_path.py [--rows 1000000]

Each measurement runs the real `job=generate` in its own process, with the model and its loop
replaced by a trivial one. It prints one JSON line for each.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and chat template
PROMPT_WORDS, OUTPUT_TOKENS, REQUESTS = 40, 128, 1024
STEP_SECONDS = 0.010  # paced: one token a request and step, or 102,400 tokens/s
CALLS_A_STEP = 20  # PyTorch calls, each of which gives up the GIL


class TrivialLoop:
    """Unpaced, it finishes a request in one step. Paced, it acts like a GPU one step ahead."""

    def __init__(self, paced: bool, vocab: int) -> None:
        self.first_request: float | None = None
        self.device_idle = 0.0
        self._paced = paced
        self._text = random.Random(0).choices(range(100, vocab), k=2**16 + OUTPUT_TOKENS)
        self._running: list[Any] = []
        self._ends: deque[float] = deque()  # of the steps in flight

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def wanted(self) -> int:
        # Admitting evenly spreads the finishes over the steps, as unequal lengths would.
        most = REQUESTS // OUTPUT_TOKENS if self._paced else REQUESTS
        return most - sum(not request.output for request in self._running[-most:])

    def add(self, request: Any) -> None:
        self.first_request = self.first_request or time.time()
        self._running.append(request)

    def step(self) -> SimpleNamespace:
        advanced, count = self._running, 1 if self._paced else OUTPUT_TOKENS
        if self._paced and advanced:
            self._launch_and_wait()
        for request in advanced:
            start = request.key % 2**16 + len(request.output)
            request.extend(self._text[start : start + count], 0)
            if len(request.output) == OUTPUT_TOKENS:
                request.finish_reason = "length"
        self._running = [request for request in advanced if not request.finish_reason]
        return SimpleNamespace(advanced=advanced, tokens=count * len(advanced))

    def abort(self) -> None:
        self._running = []

    def _launch_and_wait(self) -> None:
        for _ in range(CALLS_A_STEP):
            os.stat(".")
        now = time.perf_counter()
        free = self._ends[-1] if self._ends else now
        self.device_idle += max(0.0, now - free)
        self._ends.append(max(now, free) + STEP_SECONDS)
        if len(self._ends) > 1:
            time.sleep(max(0.0, self._ends.popleft() - now))


def run_job(paced: bool, arguments: list[str]) -> None:
    """In the child process."""
    from batchspec.__main__ import main
    from batchspec.engine import runtime
    from batchspec.text.detokenize import Detokenizer

    loops: list[TrivialLoop] = []

    def trivial_runtime(checkpoint: Any, *_: object) -> SimpleNamespace:
        tokenizer = checkpoint.tokenizer()
        loops.append(TrivialLoop(paced, len(tokenizer)))
        return SimpleNamespace(
            loop=loops[0],
            detokenizer=Detokenizer(tokenizer),
            target=SimpleNamespace(spec=SimpleNamespace(vocab=len(tokenizer))),
            generation_config={},
            eos_ids=frozenset(),
            dtype_name="float32",
            device_name="none",
        )

    runtime.Runtime = trivial_runtime  # type: ignore[assignment, misc]
    if status := main(arguments):
        sys.exit(status)
    facts = {
        "first_request": loops[0].first_request,
        "ended": time.time(),
        "device_idle": loops[0].device_idle,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(facts))


def write_input(path: Path, rows: int) -> None:
    """One row group, which is the hardest to stream and to resume."""
    rng = random.Random(0)
    words = (Path(__file__).parents[2] / "README.md").read_text().split()
    words = [word for word in words if word.isalpha()]
    texts = [" ".join(rng.choices(words, k=PROMPT_WORDS)) for _ in range(rows)]
    pq.write_table(pa.table({"id": range(rows), "text": texts}), path, row_group_size=rows)


def measure(name: str, source: Path, out: Path, rows: int, *settings: str) -> None:
    arguments = [
        *(f"model.name={MODEL}", f"input.path={source}", f"output.dir={out}"),
        *("prompt.template='Rewrite this: {{ text }}'", *settings),
    ]
    started = time.time()
    command = [sys.executable, __file__, "--child", name, *arguments]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    facts = json.loads(printed.splitlines()[-1])
    seconds = facts["ended"] - facts["first_request"]
    figures = {
        "measurement": name,
        "rows": rows,
        "output_tokens_per_s": round(rows * OUTPUT_TOKENS / seconds),
        "seconds_to_first_request": round(facts["first_request"] - started, 1),
        "peak_mib": round(facts["peak_mib"]),
    }
    if name == "resume":  # too few rows for a rate
        del figures["output_tokens_per_s"]
    if name == "paced":
        figures["device_idle_share"] = round(facts["device_idle"] / seconds, 4)
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small, large = folder / "small.parquet", folder / "large.parquet"
        # In a process of their own, since a child's peak memory starts at its parent's.
        for path, count in ((small, rows // 10), (large, rows)):
            subprocess.run([sys.executable, __file__, "--input", path, str(count)], check=True)
        measure("paced", small, folder / "paced", rows // 20, f"input.limit={rows // 20}")
        measure("unpaced", small, folder / "small", rows // 10)
        measure("unpaced", large, folder / "large", rows)

        last = max((folder / "large" / "data").iterdir())
        lost = min(rows // 1000, pq.read_metadata(last).num_rows - 1)
        kept = pq.read_table(last)
        pq.write_table(kept.slice(0, len(kept) - lost), last)
        del kept
        measure("resume", large, folder / "large", lost)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_job(sys.argv[2] == "paced", sys.argv[3:])
    elif sys.argv[1:2] == ["--input"]:
        write_input(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
