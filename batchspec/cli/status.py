"""`job=status`: what is committed, what is left, and whether every row is there exactly once."""

import time
from collections.abc import Iterable
from datetime import timedelta

from tqdm import tqdm

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.job.launch.environment import spans
from batchspec.output.card.publish import Card
from batchspec.output.folder import Committed, OutputFolder, verify_part
from batchspec.output.manifest import Manifest


def status(folder: OutputFolder, manifest: Manifest, verify: bool = False) -> None:
    """Print each shard's progress, and raise unless the whole job is complete."""
    if verify:
        _verify(folder, manifest)
    if unfinished := check_progress(folder, manifest):
        raise Incomplete(unfinished)


def check_progress(folder: OutputFolder, manifest: Manifest) -> str | None:
    """Print each shard's progress, and say what is unfinished. A repeated or stray row raises."""
    parts, foreign = folder.list_parts()
    count = len(manifest.shards)
    foreign += [folder.part_path(s, parts[s][0]).name for s in parts if s >= count]
    problems = [f"{folder.data / name} is not a part of this job: move it away" for name in foreign]

    shards = []
    # Only one ledger is held at a time, since together they take a byte for every row.
    for shard in manifest.shards:
        committed = folder.committed(manifest, shard, parts[shard.index])
        shards.append(_ShardStatus(committed))
        problems += committed.problems
    _print_table(shards)
    if kept := sum(shard.kept for shard in shards):
        done = sum(shard.done for shard in shards)
        print(f"{kept:,} rows were kept from an earlier job, and {done - kept:,} generated.")

    if problems:
        raise BatchspecError("; ".join(problems))
    if unfinished := [index for index, shard in enumerate(shards) if shard.missing != 0]:
        array = f" To resubmit the unfinished shards: --array={spans(unfinished)}"
        print(f"No row is repeated.{array if count > 1 else ''}")
        return f"{len(unfinished)} of {count} shards are unfinished"
    # The last task may have been killed before it wrote the dataset card.
    Card(folder, manifest).settle()
    print("Complete: no row is missing or repeated.")
    return None


def _verify(folder: OutputFolder, manifest: Manifest) -> None:
    parts, damaged, unsealed = folder.parts(), [], 0
    for path in tqdm(parts, unit="part", disable=None, leave=False):
        try:
            unsealed += not verify_part(path, manifest)
        except BatchspecError as error:
            damaged.append(str(error))
    if damaged:
        raise BatchspecError("\n".join(damaged))
    print(f"{len(parts) - unsealed:,} of {len(parts):,} parts match their checksums.")
    if unsealed:
        print("The others can be read, but have no checksum, so damage to them may go unseen.")


class _ShardStatus:
    def __init__(self, committed: Committed) -> None:
        self.done = committed.ledger.done
        self.missing = committed.missing if committed.counted or not committed.missing else None
        self.failed, self.capped = committed.total("errors"), committed.total("capped")
        self.last = max((footer.get("ended", 0) for footer in committed.footers), default=0)
        self.kept = sum(footer["rows"] for footer in committed.footers if "kept_from" in footer)
        # Parts copied from an earlier job say nothing about this one's speed.
        timed = [footer for footer in committed.footers if "gpu" in footer]
        seconds = max(sum(footer["ended"] - footer["started"] for footer in timed), 1e-9)
        self.rows_per_second = sum(footer["rows"] for footer in timed) / seconds
        self.tokens_per_second = sum(footer["completion_tokens"] for footer in timed) / seconds


def _print_table(shards: list[_ShardStatus]) -> None:
    rates = [shard.rows_per_second for shard in shards if shard.rows_per_second]
    typical = sum(rates) / len(rates) if rates else 0
    lines: list[tuple[str, ...]] = [
        ("shard", "done", "missing", "failed", "at length", "tokens/s", "last commit", "time left")
    ]
    times = []
    for index, shard in enumerate(shards):
        rate = shard.rows_per_second or typical
        left = shard.missing and (shard.missing / rate if rate else None)
        times.append(left)
        speed = _count(round(shard.tokens_per_second) or None)
        last = f"{_duration(time.time() - shard.last)} ago" if shard.last else "-"
        counts = map(_count, (shard.done, shard.missing, shard.failed, shard.capped))
        lines.append((str(index), *counts, speed, last, _duration(left)))
    totals = (
        _sum(getattr(s, name) for s in shards) for name in ("done", "missing", "failed", "capped")
    )
    speed = _count(round(sum(shard.tokens_per_second for shard in shards)) or None)
    longest = None if None in times else max(left or 0 for left in times)
    lines.append(("all", *map(_count, totals), speed, "", _duration(longest)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def _sum(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(count or 0 for count in listed)


def _count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _duration(seconds: float | None) -> str:
    return "?" if seconds is None else str(timedelta(seconds=round(max(seconds, 0))))
