"""Run the start of a long job with drafter=learn, and check its text against drafter=none.

    python jobs/benchmark/learning/run_job.py MODEL gsm8k_train.parquet FOLDER [key=value ...]

The job has two shards, and samples as one of the benchmark's workloads does. Its first shard runs
until it has drafted with its head for a while. The command decides everything itself, so it may not
train: it seldom does at full batch, or where lookup predicts the text well.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from break_even import break_even, compare_text, footers_of, latest_run

from batchspec.core.errors import EXIT_INCOMPLETE

_SETTINGS = ("prompt.column=question", "output.flush_seconds=60")
_SAMPLING = {
    "math": ("temperature=0.7", "max_tokens=512"),
    "reason": ("temperature=0.9", "max_tokens=6144", "ignore_eos=true"),
}
_NO_HEAD = "staying on lookup|back on suffix lookup"  # After these, a run has nothing to show.


@dataclass(frozen=True)
class Stop:
    """A run gets the signal `how`, `seconds` after it first logs a line with the pattern."""

    pattern: str
    seconds: float
    how: signal.Signals = signal.SIGTERM


def run(settings: list[str], stop: Stop | None, limit: float) -> None:
    """Prints the command's log with the seconds since its start."""
    command = [sys.executable, "-m", "batchspec", "job=generate", *settings]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr is not None
        timers, reached = [threading.Timer(limit, job.terminate)], False
        timers[0].start()
        try:
            for line in job.stderr:
                print(f"{time.monotonic() - began:6.0f} s  {line}", end="", file=sys.stderr)
                if stop and re.search(_NO_HEAD, line):
                    job.terminate()
                elif stop and not reached and re.search(stop.pattern, line):
                    reached = True
                    timers.append(threading.Timer(stop.seconds, job.send_signal, [stop.how]))
                    timers[-1].start()
        finally:
            for timer in timers:
                timer.cancel()
    if stop and not reached:
        raise SystemExit(f"the run ended before it logged {stop.pattern!r}")
    if job.returncode not in ((0, EXIT_INCOMPLETE, -stop.how) if stop else (0,)):
        raise SystemExit(f"the run ended with status {job.returncode}")


def only_some_written(questions: pa.Table, output: Path, count: int) -> pa.Table:
    """Keeps `count` of the rows in `output`, evenly spread.

    A row's index is part of its seed, so the others stay in place as nulls, which fail at once.
    """
    written = np.sort(pq.read_table(output / "data", columns=["row_index"])["row_index"])
    chosen = written[np.linspace(0, len(written) - 1, count).astype(int)]
    rows = np.arange(chosen[-1] + 1)
    return questions.take(pa.array(rows, mask=~np.isin(rows, chosen)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("questions", help="a Parquet file with the column `question`")
    parser.add_argument("folder", type=Path, help="a new one, for the inputs and outputs")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--workload", choices=list(_SAMPLING), default="reason")
    parser.add_argument("--copies", type=int, default=8, help="of the questions, in the input")
    parser.add_argument("--after", type=float, default=120, help="seconds to run with the head")
    parser.add_argument("--kill", type=float, help="first, kill a run this long into its training")
    parser.add_argument("--second-shard", action="store_true", help="then run that with the head")
    parser.add_argument("--compare", type=int, default=24, help="rows for drafter=none")
    parser.add_argument("--limit", type=float, default=900, help="seconds for any one run")
    args = parser.parse_intermixed_args()

    args.folder.mkdir(parents=True)
    once = pq.read_table(args.questions, columns=["question"])
    questions = pa.concat_tables([once] * args.copies)

    def job(name: str, rows: pa.Table) -> list[str]:
        pq.write_table(rows, source := args.folder / f"{name}.parquet")
        paths = {"model.name": args.model, "input.path": source, "output.dir": args.folder / name}
        given = [f"{k}={json.dumps(str(path), ensure_ascii=False)}" for k, path in paths.items()]
        sampling = [f"sampling.{setting}" for setting in _SAMPLING[args.workload]]
        return [*given, *_SETTINGS, *sampling, *args.overrides, f"drafter={name}"]

    learn, output = [*job("learn", questions), "shard.count=2"], args.folder / "learn"
    with_head = Stop("(switching to|drafting with) the head", args.after)
    if args.kill is not None:
        in_training = Stop("training a head", args.kill, signal.SIGKILL)
        run([*learn, "shard.index=0"], in_training, args.limit)
    run([*learn, "shard.index=0"], with_head, args.limit)
    print(json.dumps(break_even(latest_run(footers_of(output, 0)))), flush=True)
    if args.second_shard:
        run([*learn, "shard.index=1"], with_head, args.limit)
    plain = job("none", only_some_written(questions, output, args.compare))
    run([*plain, "output.max_error_rate=1"], None, args.limit)
    print(json.dumps(compare_text(output, args.folder / "none")))


if __name__ == "__main__":
    main()
