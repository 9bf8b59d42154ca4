"""Plans a job's input files, checks them against the plan, and reads a shard's rows from them."""

import logging
import os
import posixpath
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.output_names import PART
from batchspec.core.retry import reading, with_backoff
from batchspec.inputs.columns import conform_rows, normalize_name, parsing_json
from batchspec.inputs.files.listing import Listing
from batchspec.inputs.files.partitions import partition_of, with_partition, with_partition_fields
from batchspec.inputs.files.spans import MAX_HASHED_BYTES, hash_spans, is_intact
from batchspec.inputs.formats import open_format
from batchspec.inputs.formats.base import Chunk, Extent, Scan, Wanted
from batchspec.inputs.formats.text import decompressed
from batchspec.inputs.growth import continued, current_names, unchanged
from batchspec.inputs.options import InputOptions
from batchspec.inputs.part_order import are_parts, number_rows, part_groups, read_keys, row_bounds
from batchspec.inputs.plan import PLAN_VERSION, InputFile, InputPlan

log = logging.getLogger(__name__)

_PLANNING_THREADS = 8  # Planning waits for storage, not for the CPU.
IS_NEW = "is new"  # A difference ends like this if it is a file that the input has gained.
_CHANGED = "it has changed since the job was planned"
_Stamp = tuple[int, int] | None  # A local file has (size, mtime), and a remote file has None.


class FileSource:
    """A source whose rows are in files.

    `columns` are the columns that the prompt needs. Files that cannot change, such as those of a
    Hub commit, have a `version`, which stands in for their fingerprints.
    """

    def __init__(
        self,
        listing: Listing,
        options: InputOptions,
        columns: Sequence[str],
        version: str | None = None,
    ) -> None:
        self._listing, self._columns, self._version = listing, columns, version
        self._format = open_format(listing.format, options, columns)
        self._limit, self._allow_partial = options.limit, options.allow_partial
        self._fingerprints: dict[str, tuple[_Stamp, str]] = {}

    def plan(self) -> InputPlan:
        return self._plan(list(self._listing.sizes))

    def extend(self, earlier: InputPlan) -> InputPlan:
        if earlier.files is None:
            return unchanged(earlier, self.plan())
        sizes = self._listing.sizes
        then = {file.name: (file.size, file.fingerprint) for file in earlier.files}
        with _planning_pool() as pool:
            fingerprints = (fingerprint for _, fingerprint in pool.map(self._fingerprint, sizes))
            now = dict(zip(sizes, zip(sizes.values(), fingerprints, strict=True), strict=True))
        old = dict(zip(current_names(then, now), earlier.files, strict=True))
        new = [name for name in sizes if name not in old]
        if new or earlier.version == PLAN_VERSION:
            return continued(earlier, self._plan([*old, *new]))
        # An older release may have read these files differently, and its plan stays in force.
        return replace(earlier, files=tuple(replace(file, name=name) for name, file in old.items()))

    def _plan(self, names: list[str]) -> InputPlan:
        if self._listing.confirm:
            with reading(self._listing.root):
                with_backoff(self._listing.confirm)
        with _planning_pool() as pool:
            files, scans = zip(*pool.map(self._scan, names), strict=True) if names else ((), ())
            by_name = dict(zip(names, scans, strict=True))
            self._report_malformed(by_name)
            self._refuse_strays(by_name)
            schema = self._format.schema((name, scan.types) for name, scan in by_name.items())
            if not schema.names:
                path = self._path(names[0] if names else "")
                raise BatchspecError(f"the input {path} has no rows")
            files = tuple(pool.map(self._with_spans, files, self._extents_to_hash(scans)))
            if self._listing.format == "parquet" and are_parts(names, schema):
                files = tuple(pool.map(self._with_bounds, files))
        schema = with_partition_fields(parsing_json(schema), [file.partition for file in files])
        return InputPlan(schema, files)

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        """Names and sizes are compared for every file, and content for those that hold `rows`."""

        def wanted(start: int, stop: int) -> bool:
            return start < rows.stop and stop > rows.start

        planned, sizes = {file.name: file.size for file in plan.files or ()}, self._listing.sizes
        found = [f"the input file {name} is gone" for name in planned if name not in sizes]
        new = [name for name in sizes if name not in planned]
        if self._allow_partial:  # The job that writes the input may have gone on.
            new = [name for name in new if not PART.fullmatch(posixpath.basename(name))]
        found += [f"the input file {name} {IS_NEW}" for name in new]
        changed = [name for name in sizes if planned.get(name, sizes[name]) != sizes[name]]
        if not found and not changed:
            ours = list(_overlapping(plan, wanted).values())
            if plan.of_parts:  # A row's number depends on every part of its group.
                groups = (g for g in part_groups(plan.files or ()) if wanted(g.start, g.stop))
                ours = [
                    (file, lambda start, stop: start < stop) for g in groups for file in g.files
                ]
            changed = [file.name for file, own in ours if self._has_changed(file, own)]
        return found + [f"the input file {name} has changed" for name in changed]

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        return self._read_parts(plan, wanted) if plan.of_parts else self._read_files(plan, wanted)

    def _read_parts(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        """Reads another job's output, whose rows are numbered as part_order.py describes."""
        for group in part_groups(plan.files or ()):
            if not wanted(group.start, group.stop):
                continue
            keys = [self._keys(file) for file in group.files]
            for planned, numbers, wanted_here in number_rows(group, keys, wanted):
                if wanted_here(0, planned.rows):
                    for chunk in self._read(plan, planned, wanted_here):
                        own = numbers[chunk.start : chunk.start + len(chunk.batch)].tolist()
                        yield replace(chunk, start=own[0], numbers=own)

    def _keys(self, planned: InputFile) -> pa.Table:
        with self._open(planned.name) as file:
            if self._fingerprint(planned.name)[1] != planned.fingerprint:
                raise BatchspecError(_CHANGED)
            return read_keys(file)

    def _read_files(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        for first, (planned, wanted_here) in _overlapping(plan, wanted).items():
            if wanted_here(0, planned.rows):
                for chunk in self._read(plan, planned, wanted_here):
                    yield replace(chunk, start=first + chunk.start)

    def _read(self, plan: InputPlan, planned: InputFile, wanted: Wanted) -> Iterator[Chunk]:
        """Reads one file, numbering its rows from 0, and checks each chunk before yielding it."""
        stamp, fingerprint = self._fingerprint(planned.name)
        where = f" (in {planned.name})" if len(self._listing.sizes) > 1 else ""
        unchecked = deque(planned.spans)
        with self._open(planned.name) as file:
            if fingerprint != planned.fingerprint:
                raise BatchspecError(_CHANGED)
            if plan.version == 1 and not self._format.seeks:
                self._confirm_row_count(planned)
            for chunk in self._format.read(file, plan.schema, wanted, planned.dialect):
                end = chunk.start + len(chunk.batch)
                if end > planned.rows or (stamp and _stamp(file) != stamp):
                    break
                while unchecked and unchecked[0].first_row < end:
                    span = unchecked.popleft()
                    if span.first_row + span.rows > chunk.start and not is_intact(file, span):
                        raise BatchspecError(_CHANGED)
                batch, misfits = conform_rows(chunk.batch, plan.schema)
                faults = {at: fault + where for at, fault in {**misfits, **chunk.faults}.items()}
                yield Chunk(chunk.start, with_partition(batch, planned.partition), faults)
                if not wanted(end, planned.rows):
                    return
        # The next run checks the content, and so tells an edit from a `touch` or a cut connection.
        raise Incomplete(f"{self._path(planned.name)} changed or ended early while it was read")

    def _scan(self, name: str) -> tuple[InputFile, Scan[Any]]:
        stamp, fingerprint = self._fingerprint(name)
        with reading(self._path(name)):
            scan = self._format.scan(partial(self._open, name))
        partition = partition_of(name, scan.names) if self._listing.partitioned else {}
        size, rows = self._listing.sizes[name], scan.counts.rows
        modified = stamp[1] if stamp and scan.extents else None
        file = InputFile(name, size, rows, fingerprint, scan.dialect, partition)
        return replace(file, modified=modified), scan

    def _extents_to_hash(self, scans: Sequence[Scan[Any]]) -> Iterator[list[Extent]]:
        """Yields each file's row groups, as far as `input.limit` and the limit on bytes reach."""
        first = hashed = 0
        for scan in scans:
            chosen, row = [], first
            for extent in scan.extents if self._version is None else ():
                hashed += extent.size
                if hashed > MAX_HASHED_BYTES or (self._limit is not None and row >= self._limit):
                    break
                chosen.append(extent)
                row += extent.rows
            yield chosen
            first += scan.counts.rows

    def _with_spans(self, planned: InputFile, extents: list[Extent]) -> InputFile:
        if not extents:
            return planned
        with self._open(planned.name) as file:
            return replace(planned, spans=hash_spans(file, extents))

    def _with_bounds(self, planned: InputFile) -> InputFile:
        with self._open(planned.name) as file:
            return replace(planned, row_bounds=row_bounds(file))

    def _has_changed(self, planned: InputFile, wanted: Wanted) -> bool:
        stamp, fingerprint = self._fingerprint(planned.name)
        if fingerprint != planned.fingerprint:
            return True
        # A copy has another mtime too, so only the content can tell that a file was edited.
        touched = stamp is not None and planned.modified not in (None, stamp[1])
        if touched and wanted(sum(span.rows for span in planned.spans), planned.rows):
            log.warning(
                "%s was written or copied after the job was planned, and is too large to be "
                "checked in full",
                self._path(planned.name),
            )
        spans = [s for s in planned.spans if touched or wanted(s.first_row, s.first_row + s.rows)]
        if not spans:
            return False
        with self._open(planned.name) as file:
            return not all(is_intact(file, span) for span in spans)

    def _confirm_row_count(self, planned: InputFile) -> None:
        """Refuses a text file whose rows are no longer those that a plan of version 1 counted.

        That version detected the encoding in another way, which matters only if there are NULs.
        """
        with self._open(planned.name) as file:
            if b"\0" not in decompressed(file).peek():
                return
        if (rows := self._scan(planned.name)[0].rows) != planned.rows:
            raise BatchspecError(
                f"it now reads as {rows:,} rows, but the job was planned with {planned.rows:,}. "
                "Finish the job with the release that started it"
            )

    def _fingerprint(self, name: str) -> tuple[_Stamp, str]:
        """Hashes a file once a run, and again only if its size or mtime changes."""
        if self._version is not None:
            return None, self._version
        with self._open(name) as file:
            stamp, known = _stamp(file), self._fingerprints.get(name)
            if known is None or known[0] != stamp:
                known = stamp, self._format.fingerprint(file, self._listing.sizes[name])
                self._fingerprints[name] = known
        return known

    def _report_malformed(self, scans: dict[str, Scan[Any]]) -> None:
        counts_by_file = {
            name: scan.counts for name, scan in scans.items() if scan.counts.malformed
        }
        if not counts_by_file:
            return
        name, counts = next(iter(counts_by_file.items()))
        first = f"{self._path(name)}, {counts.first_fault}"
        malformed = sum(counts.malformed for counts in counts_by_file.values())
        if malformed == sum(scan.counts.rows for scan in scans.values()):
            raise BatchspecError(
                f"no row of the input can be read as {self._listing.format} "
                f"(input.format sets another). The first: {first}"
            )
        log.warning(
            "malformed input rows, which become error rows: %d. The first: %s", malformed, first
        )

    def _refuse_strays(self, scans: dict[str, Scan[Any]]) -> None:
        """Refuses a file that has none of the prompt's columns, if other files have them."""
        needed = set(map(normalize_name, self._columns))
        named = {
            name: scan.names for name, scan in scans.items() if scan.counts.rows and scan.names
        }
        strays = [
            name for name, own in named.items() if needed.isdisjoint(map(normalize_name, own))
        ]
        if 0 < len(strays) < len(named):
            raise BatchspecError(
                f"{self._path(strays[0])} has the columns {list(named[strays[0]])}, and none of "
                f"{list(self._columns)} as the other files do. Leave it out with a glob"
            )

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        opening = partial(self._listing.open, name, self._format.seeks)
        with reading(self._path(name)), with_backoff(opening) as file:
            yield file

    def _path(self, name: str) -> str:
        return posixpath.join(self._listing.root, name)


@contextmanager
def _planning_pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(_PLANNING_THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _stamp(file: BinaryIO) -> _Stamp:
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, OSError):  # The file is not local.
        return None
    return status.st_size, status.st_mtime_ns


def _overlapping(plan: InputPlan, wanted: Wanted) -> dict[int, tuple[InputFile, Wanted]]:
    """Finds the files that hold a wanted row, by the index of their first row.

    Each comes with `wanted` for rows that are numbered from the start of that file.
    """

    def within(first: int, rows: int, start: int, stop: int) -> bool:
        return start < rows and wanted(first + start, first + min(stop, rows))

    found: dict[int, tuple[InputFile, Wanted]] = {}
    first = 0
    for file in plan.files or ():
        if within(first, file.rows, 0, file.rows):
            found[first] = file, partial(within, first, file.rows)
        first += file.rows
    return found
