"""The output folder. Its committed parts are the only record of progress."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_ROWS
from batchspec.core.output_names import CLUTTER, MANIFEST, PART, STREAM_END
from batchspec.core.schema import whole
from batchspec.output.checksum import is_intact
from batchspec.output.durable import staging_path
from batchspec.output.manifest import Manifest
from batchspec.output.shards import Ledger, Shard
from batchspec.output.stores.location import Location, store_at

Result = TypeVar("Result")

FOOTER_KEY = b"batchspec"
_REMEDY = "delete it, and its rows will be generated again"
_MOST_NAMED = 8
_INDICES = ["row_index", "sample_index"]


@dataclass(frozen=True)
class Committed:
    """What one shard's parts hold."""

    ledger: Ledger
    footers: list[dict[str, Any]]
    next_part: int
    counted: bool  # whether the row count is known; it is not until a stream's end is seen
    problems: list[str]  # Each names the parts with repeated or stray rows, and the remedy.

    def checked(self) -> "Committed":
        if self.problems:
            raise BatchspecError("; ".join(self.problems))
        return self

    def total(self, count: str) -> int:
        return sum(footer.get(count, 0) for footer in self.footers)

    @property
    def missing(self) -> int:
        return len(self.ledger.rows) * self.ledger.samples - self.ledger.done


class OutputFolder:
    """Its files may be in a bucket. So read a part with `open_part`, and write through `store`."""

    def __init__(self, path: Location) -> None:
        self.path, self.store = path, store_at(path)
        self.data, self.logs = path / "data", path / "logs"

    @property
    def staging(self) -> Path:
        """Where to write a file before the store takes it. This folder is always local."""
        return self.store.staging

    def manifest(self) -> Manifest | None:
        file = self.path / MANIFEST
        if isinstance(self.path, Path) and self.path.exists() and not self.path.is_dir():
            raise BatchspecError(f"output.dir={self.path} is a file")
        # The parts are listed before the manifest is read. A part is only ever committed after the
        # manifest, so parts that were listed without one cannot be a concurrent task's.
        occupied = any(self.list_parts())
        try:
            return Manifest.from_json(file.read_bytes(), str(file))
        except FileNotFoundError:
            if occupied:
                raise BatchspecError(
                    f"{self.data} has files, but no {MANIFEST} lies beside it; use a new output.dir"
                ) from None
            if self.path.name == "data" and OutputFolder(self.path.parent).parts():
                raise BatchspecError(
                    f"{self.path} holds a job's parts; that job's folder is {self.path.parent}"
                ) from None
            return None

    def confirm(self, manifest: Manifest) -> None:
        """Raise unless the folder still holds this job. A user may delete it under a task."""
        if self._manifest_now() != manifest.job_id:
            raise BatchspecError(
                f"{self.path} no longer holds the job that this task started: it was deleted or "
                "replaced, so the task writes nothing more"
            )

    def _manifest_now(self) -> str | None:
        """The stored job's id. A plan may be large, so it is not validated at every commit."""
        try:
            created = json.loads((self.path / MANIFEST).read_bytes())["created"]
            return datetime.fromisoformat(created).isoformat()
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def create(self) -> None:
        self.store.create()

    def publish_manifest(self, manifest: Manifest) -> Manifest:
        """Returns the manifest in force: another task's, if that one came first."""
        file = self.path / MANIFEST
        self._publish_text(manifest.to_json(), MANIFEST)
        return Manifest.from_json(file.read_bytes(), str(file))

    def stream_length(self) -> int | None:
        path = self.path / STREAM_END
        try:
            return parse_stream_length(path.read_bytes(), str(path))
        except FileNotFoundError:
            return None

    def record_stream_length(self, rows: int) -> None:
        self._publish_text(json.dumps({"rows": rows}), STREAM_END)
        if self.stream_length() != rows:
            raise BatchspecError(
                f"the input stream has {rows} rows now, but had {self.stream_length()} before"
            )

    def _publish_text(self, text: str, name: str) -> None:
        staged = staging_path(self.staging, name)
        staged.write_text(text, "utf-8")
        self.store.publish(staged, name)

    def part_path(self, shard: int, number: int) -> Location:
        return self.data / f"part-{shard:05d}-{number:06d}.parquet"

    def list_parts(self) -> tuple[dict[int, list[int]], list[str]]:
        """Each shard's part numbers in order, and the names of any other files."""
        numbers, others = defaultdict(list), []
        for name in sorted(self.store.list("data")):
            if match := PART.fullmatch(name):
                numbers[int(match[1])].append(int(match[2]))
            elif not CLUTTER.fullmatch(name):
                others.append(name)
        return numbers, others

    def committed(
        self, manifest: Manifest, shard: Shard, listed: Iterable[int] | None = None
    ) -> Committed:
        listed = set(self.list_parts()[0][shard.index] if listed is None else listed)
        streamed = self.stream_length()
        ledger = Ledger(manifest.rows_of(shard, streamed), manifest.samples)
        footers, next_part = [], max(listed, default=-1) + 1
        # A listing made while another task commits can skip a name, so every lower one is tried.
        every = enumerate(self.part_path(shard.index, n) for n in range(next_part))
        paths = [path for number, path in every if number in listed or path.exists()]
        repeating, straying = [], []
        contents = self.read_each(paths, partial(_read_indices, manifest=manifest))
        for path, (footer, pairs) in zip(paths, contents, strict=True):
            repeats, strays = ledger.repeats, ledger.strays
            footers.append(footer)
            _record(pairs, ledger)
            repeating += [path] * (ledger.repeats > repeats)
            straying += [path] * (ledger.strays > strays)
        problems = []
        if repeating:
            firsts = _sharing_rows(paths, repeating, manifest, Ledger(ledger.rows, ledger.samples))
            where = f", which are also in {_named(firsts)}" if firsts else ""
            problems.append(
                f"shard {shard.index} has {ledger.repeats:,} repeated rows{where}: "
                f"delete {_named(repeating)}, and run the job again"
            )
        if straying:
            problems.append(
                f"shard {shard.index} has {ledger.strays:,} rows that are not its own: "
                f"delete {_named(straying)}, and run the job again"
            )
        return Committed(ledger, footers, next_part, manifest.is_counted(streamed), problems)

    def read_each(
        self, paths: Sequence[Location], read: Callable[[Location], Result]
    ) -> Iterator[Result]:
        """Yields what `read` gives for each part, in order, reading a few of them at a time."""
        readers = self.store.readers
        with ThreadPoolExecutor(readers) as pool:
            for start in range(0, len(paths), readers):
                yield from pool.map(read, paths[start : start + readers])

    def is_in_data(self, path: Location) -> bool:
        return f"{path.resolve()}/".startswith(f"{self.data.resolve()}/")

    def parts(self) -> list[Location]:
        listed = self.list_parts()[0].items()
        return [self.part_path(shard, number) for shard, numbers in listed for number in numbers]


def parse_stream_length(content: bytes, where: str) -> int:
    try:
        return int(whole(0, MAX_ROWS).check("rows", json.loads(content)["rows"]))
    except (ValueError, KeyError, TypeError):
        raise BatchspecError(f"{where} is damaged; delete it, and run the job again") from None


def read_footer(part: pq.ParquetFile) -> dict[str, Any]:
    """A part's batchspec metadata, which is empty if another tool has rewritten the part."""
    return dict(json.loads((part.metadata.metadata or {}).get(FOOTER_KEY, "{}")))


def check_owner(where: Location | str, footer: Mapping[str, Any], manifest: Manifest) -> None:
    """Refuse another job's part. A part of format 1 names no job, so only its age can tell."""
    is_older = footer.get("format_version") == 1 < manifest.version
    if is_older or footer.get("job", manifest.job_id) != manifest.job_id:
        raise BatchspecError(f"{where} was written by another job; {_REMEDY}")


@contextmanager
def open_part(path: Location, manifest: Manifest) -> Iterator[pq.ParquetFile]:
    """Opens a part of the manifest's job. Each page is checked as it is read."""
    try:
        with (
            nullcontext(path) if isinstance(path, Path) else path.open("rb") as file,
            pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True) as part,
        ):
            check_owner(path, read_footer(part), manifest)
            yield part
    except (OSError, KeyError, UnicodeError, json.JSONDecodeError, pa.ArrowException) as error:
        if getattr(error, "errno", None):  # the filesystem failed, not the file
            raise
        raise BatchspecError(f"{path} is damaged ({error}); {_REMEDY}") from error


def part_batches(
    part: pq.ParquetFile, rows: int, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """No batch spans row groups, whose size the writer has bounded however large a row is."""
    for group in range(part.num_row_groups):
        yield from part.iter_batches(rows, [group], columns, use_threads=False)


def verify_part(path: Location, manifest: Manifest) -> bool:
    """Read a whole part, and raise if it is damaged. Returns whether it has a checksum."""
    with open_part(path, manifest) as part:
        if (checksum := read_footer(part).get("checksum")) is None:
            for batch in part_batches(part, 256):
                batch.validate(full=True)
        elif not is_intact(path, str(checksum)):
            raise BatchspecError(f"{path} is damaged (its checksum does not match); {_REMEDY}")
    return checksum is not None


def indices(batch: pa.RecordBatch | pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return np.asarray(batch["row_index"], np.int64), np.asarray(batch["sample_index"], np.int64)


def _named(paths: list[Location]) -> str:
    more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more


def _sharing_rows(
    paths: list[Location], repeating: list[Location], manifest: Manifest, ledger: Ledger
) -> list[Location]:
    """Finds the other parts that share a row with those in `repeating`. `ledger` starts empty."""
    for path in repeating:
        _record(_read_indices(path, manifest)[1], ledger)
    found = []
    for path in sorted(set(paths) - set(repeating), key=str):
        repeats = ledger.repeats
        _record(_read_indices(path, manifest)[1], ledger)
        found += [path] * (ledger.repeats > repeats)
    return found


def _read_indices(path: Location, manifest: Manifest) -> tuple[dict[str, Any], pa.Table]:
    with open_part(path, manifest) as part:
        return read_footer(part), part.read(_INDICES, use_threads=False).select(_INDICES)


def _record(pairs: pa.Table, ledger: Ledger) -> None:
    for batch in pairs.to_batches(2**16):
        ledger.add(*indices(batch))
