"""Print results as a Markdown table, and draw those that have a peer on the same host.

    python jobs/benchmark/report.py RESULTS [--peer vllm] [--page FILE.md] [--chart FILE.svg]

--page replaces the earlier table in that file. The chart needs matplotlib. With --peer, a result
that has `"in_table": false` is left out.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]
_RATE = "output_tokens_per_s"
_SAME = ("host", "gpu", "model", "precision", "workload", "requests")
_COLUMNS = {
    "Hardware": "---",
    "Model": "---",
    "Workload": "---",
    "Drafter": "---",
    "Runs": "--:",
    "Tokens/s": "--:",
    "Tokens per step": "--:",
    "Share of the limit": "--:",
    "Peer's best": "--:",
    "Ratio": "--:",
}


@dataclass(frozen=True)
class Comparison:
    ours: Result
    peer: Result | None  # the fastest other engine on the same requests and host

    @property
    def workload(self) -> str:
        most = self.ours["max_requests"]
        return f"`{self.ours['workload']}`" + (f", up to {most:,} at a time" if most else "")

    @property
    def drafter(self) -> str:
        beside = self.ours["settings"].get("suffix")
        return f"`{self.ours['drafter']}`" + (" and `suffix`" if beside else "")

    @property
    def peer_name(self) -> str:
        assert self.peer is not None
        engine, drafter = self.peer["engine"], self.peer["drafter"]
        return str(engine) if drafter == "none" else f"{engine} with `{drafter}`"

    @property
    def limit(self) -> int | None:
        """The estimate assumes that all requests run at once."""
        ours = self.ours
        together = (ours["max_requests"] or ours["requests"]) >= ours["requests"]
        return ours["plain_limit_tokens_per_s"] if together else None

    def cells(self) -> list[str]:
        ours, peer, rate = self.ours, self.peer, self.ours[_RATE]
        return [
            *(f"{ours['gpu']}, {ours['precision']}", ours["model"], self.workload),
            *(self.drafter, str(ours["runs"]), f"{rate:,}"),
            f"{ours['tokens_per_step']:.2f}",
            f"{rate / self.limit:.0%}" if self.limit else "",
            f"{self.peer_name}: {peer[_RATE]:,}" if peer else "",
            f"{rate / peer[_RATE]:.2f}" if peer else "",
        ]


def _conditions(result: Result) -> list[Any]:
    """A limit that the workload cannot exceed is the same as none."""
    at_a_time = min(result["max_requests"] or result["requests"], result["requests"])
    return [*(result[key] for key in _SAME), at_a_time]


def compare(results: list[Result]) -> list[Comparison]:
    """Rows keep the order of the results, except that those of one kind of GPU come together.

    A batch-invariant peer gets a row of its own, since it is seldom the fastest.
    """
    peers = [result for result in results if not result["engine"].startswith("batchspec")]

    def rows(ours: Result) -> list[Comparison]:
        alike = [peer for peer in peers if _conditions(peer) == _conditions(ours)]
        alike.sort(key=lambda peer: peer[_RATE])
        best = {peer["engine"].endswith("batch-invariant"): peer for peer in alike}
        return [Comparison(ours, best[key]) for key in sorted(best)] or [Comparison(ours, None)]

    gpus = [result["gpu"] for result in results]
    by_gpu = sorted(results, key=lambda result: gpus.index(result["gpu"]))
    return [row for result in by_gpu if result not in peers for row in rows(result)]


def beside(engine: str, comparisons: list[Comparison]) -> list[Comparison]:
    shown = (each for each in comparisons if each.ours.get("in_table", True))
    return [each for each in shown if each.peer and each.peer["engine"].startswith(engine)]


def table(comparisons: list[Comparison]) -> str:
    rows = [list(_COLUMNS), list(_COLUMNS.values()), *(each.cells() for each in comparisons)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def replace_table(page: Path, new: str) -> None:
    header = re.escape(new.partition("\n")[0])
    text, count = re.subn(rf"^{header}(\n\|.*)*", lambda _: new, page.read_text(), flags=re.M)
    if count != 1:
        raise SystemExit(f"{page} must hold one table of results, but it holds {count}")
    page.write_text(text)


def draw(comparisons: list[Comparison], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.5 * len(comparisons)), layout="constrained")
    axes, labels = figure.subplots(), []
    for place, each in enumerate(comparisons):
        assert each.peer is not None
        ours, ratio = each.ours, each.ours[_RATE] / each.peer[_RATE]
        bar = axes.barh(place, ratio, 0.6, color="#2a6fb0" if ratio >= 1 else "#c0504d")
        axes.bar_label(bar, [f"{ratio:.2f}"], padding=3)
        what = f"{ours['model']} in {ours['precision']}, {each.workload}, drafter: {each.drafter}"
        labels.append(f"{what}\nagainst {each.peer_name}, {ours['gpu']}".replace("`", ""))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Output tokens/s, over the peer's on the same host")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "batchspec"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--peer", help="keep only the rows whose best peer is this engine")
    parser.add_argument("--page", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    comparisons = compare([json.loads(line) for line in args.results.read_text().splitlines()])
    if args.peer:
        comparisons = beside(args.peer, comparisons)
    print(table(comparisons))
    if args.page:
        replace_table(args.page, table(comparisons))
    if args.chart:
        if not (paired := [each for each in comparisons if each.peer]):
            parser.error("no result has a peer's from the same host, so there is nothing to draw")
        draw(paired, args.chart)


if __name__ == "__main__":
    main()
