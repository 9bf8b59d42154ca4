"""Tell when a job that trained a head with drafter=learn catches up with one that stays on lookup.

    python jobs/benchmark/learning/break_even.py LEARNED [--shard 0] [--reference FOLDER]

It reads the shard's latest run, which may have been stopped early, and prints its rates before,
during and after the training. The rate before is lookup's, which rises for some minutes as its
table fills. If the training began sooner, that rise is credited to the head. With --reference, it
also compares the text of the rows that both jobs have generated.
"""

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchspec.output.folder import OutputFolder, read_footer
from batchspec.output.report.throughput import Rates, Throughput


def footers_of(folder: Path, shard: int) -> list[Mapping[str, Any]]:
    output = OutputFolder(folder)
    numbers, _ = output.list_parts()
    return [read_footer(pq.ParquetFile(output.part_path(shard, n))) for n in numbers.get(shard, [])]


def latest_run(footers: Iterable[Mapping[str, Any]]) -> Rates:
    """Within a run, each part starts when the one before it ends."""
    throughput, ended = Throughput(), None
    for footer in sorted(footers, key=lambda footer: footer["started"]):
        if footer["started"] != ended:
            throughput = Throughput()
        throughput.add(footer)
        ended = footer["ended"]
    if (rates := throughput.rates()) is None:
        raise SystemExit("the shard has no rows")
    return rates


def break_even(run: Rates) -> dict[str, Any]:
    rates, training = run.tokens_per_second, np.flatnonzero(run.training)
    if not len(training) or training[0] == 0 or training[-1] + 1 == len(rates):
        raise SystemExit("the run did not train a head and go on with it; its log says why")
    before, during, after = np.split(rates, [training[0], training[-1] + 1])
    # Only the second half of a phase is steady. In the first, lookup's table fills, or the running
    # requests are prefilled again.
    lookup, head = (float(np.median(phase[len(phase) // 2 :])) for phase in (before, after))
    width = run.seconds / len(rates)
    # The tokens that training and switching cost are won back at the difference of the rates.
    lost = width * ((lookup - during).sum() + (head - after).sum())
    tokens = None
    if head > lookup:
        until_switch = width * (before.sum() + lookup * len(during))
        tokens = round(until_switch + max(lost, 0) * lookup / (head - lookup))
    phases = {"before": lookup, "during": during.mean(), "after": head}
    return {"tokens_per_s": {k: round(v) for k, v in phases.items()}, "break_even_tokens": tokens}


def compare_text(learned: Path, reference: Path) -> dict[str, int]:
    keys, generated = ["row_index", "sample_index"], pc.field("finish_reason") != "error"
    ours, theirs = (
        pq.read_table(folder / "data", columns=[*keys, "completion"], filters=generated)
        for folder in (learned, reference)
    )
    both = ours.join(theirs, keys, join_type="inner", right_suffix="_reference")
    same = both.filter(pc.field("completion") == pc.field("completion_reference"))
    return {"compared_rows": len(both), "rows_with_other_text": len(both) - len(same)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("learned", type=Path)
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--reference", type=Path, help="the same job with another drafter")
    args = parser.parse_args()
    result = break_even(latest_run(footers_of(args.learned, args.shard)))
    if args.reference:
        result |= compare_text(args.learned, args.reference)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
