"""Compare a job of one shard that ran with drafter=learn to the same job with another drafter.

    python jobs/benchmark/learning/break_even.py LEARNED OTHER

It prints the rates before, during and after the training, whether the texts are the same, and the
output tokens at which the learning job catches up. The phases are cut at 1/80 of the running time.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from batchspec.output.folder import read_footer
from batchspec.output.report.throughput import Rates, Throughput


def rates_of(folder: Path) -> Rates:
    throughput = Throughput()
    for part in (folder / "data").glob("*.parquet"):
        throughput.add(read_footer(pq.ParquetFile(part)))
    if (rates := throughput.rates()) is None:
        raise SystemExit(f"{folder} holds no rows")
    return rates


def compare(learned: Rates, other: Rates) -> dict[str, Any]:
    rates, training = learned.tokens_per_second, np.flatnonzero(learned.training)
    if not len(training) or training[-1] + 1 == len(rates):
        raise SystemExit("the job did not train a head and go on with it; its log says why")
    before, during, after = np.split(rates, [training[0], training[-1] + 1])
    baseline, width = other.tokens_per_second.mean(), learned.seconds / len(rates)
    switched = width * (before.sum() + during.sum())  # tokens
    behind = width * (len(before) + len(during)) - switched / baseline  # seconds
    gain = 1 / baseline - 1 / after.mean()  # seconds for each later token
    phases = {"before": before, "during": during, "after": after}
    return {
        "tokens_per_s": {name: round(part.mean()) for name, part in phases.items() if len(part)},
        "other_tokens_per_s": round(baseline),
        "break_even_tokens": round(switched + max(behind, 0) / gain) if gain > 0 else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("learned", type=Path)
    parser.add_argument("other", type=Path)
    args = parser.parse_args()
    columns = ["row_index", "sample_index", "completion"]
    ours, theirs = (
        pq.read_table(folder / "data", columns=columns).sort_by([(c, "ascending") for c in columns])
        for folder in (args.learned, args.other)
    )
    result = compare(rates_of(args.learned), rates_of(args.other))
    print(json.dumps(result | {"same_text": ours.equals(theirs)}))


if __name__ == "__main__":
    main()
