"""Plans a job's input files, checks them against the plan, and reads a shard's rows from them."""

import logging
import os
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.retry import reading, with_backoff
from batchspec.inputs.columns import conform, normalize_name
from batchspec.inputs.formats import open_format
from batchspec.inputs.formats.base import Chunk, Scan, Wanted
from batchspec.inputs.listing import Listing
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputFile, InputPlan

log = logging.getLogger(__name__)

_PLANNING_THREADS = 8  # Planning waits for storage, not for the CPU.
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
        self._fingerprints: dict[str, tuple[_Stamp, str]] = {}

    def plan(self) -> InputPlan:
        names = list(self._listing.sizes)
        pool = ThreadPoolExecutor(_PLANNING_THREADS)
        try:
            files, scans = zip(*pool.map(self._scan, names), strict=True) if names else ((), ())
        finally:
            pool.shutdown(cancel_futures=True)
        by_name = dict(zip(names, scans, strict=True))
        self._report_malformed(by_name)
        self._refuse_strays(by_name)
        schema = self._format.schema((name, scan.types) for name, scan in by_name.items())
        if not schema.names:
            raise BatchspecError(f"the input {self._path(names[0] if names else '')} has no rows")
        return InputPlan(schema, files)

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        """Names and sizes are compared for every file, and content for those that hold `rows`."""
        planned, sizes = {file.name: file.size for file in plan.files or ()}, self._listing.sizes
        found = [f"the input file {name} is gone" for name in planned if name not in sizes]
        found += [f"the input file {name} is new" for name in sizes if name not in planned]
        changed = [name for name in sizes if planned.get(name, sizes[name]) != sizes[name]]
        if not found and not changed:
            ours = _overlapping(plan, lambda a, b: a < rows.stop and b > rows.start)
            changed = [f.name for _, f in ours if self._fingerprint(f.name)[1] != f.fingerprint]
        return found + [f"the input file {name} has changed" for name in changed]

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        for first, planned in _overlapping(plan, wanted):
            yield from self._read(plan, planned, first, wanted)

    def _read(
        self, plan: InputPlan, planned: InputFile, first: int, wanted: Wanted
    ) -> Iterator[Chunk]:
        def wanted_here(start: int, stop: int) -> bool:
            return start < planned.rows and wanted(first + start, first + min(stop, planned.rows))

        stamp, fingerprint = self._fingerprint(planned.name)
        where = f" (in {planned.name})" if len(self._listing.sizes) > 1 else ""
        with self._open(planned.name) as file:
            if fingerprint != planned.fingerprint:
                raise BatchspecError("it has changed since the job was planned")
            for chunk in self._format.read(file, plan.schema, wanted_here):
                end = chunk.start + len(chunk.batch)
                if end > planned.rows or (stamp and _stamp(file) != stamp):
                    break
                faults = {offset: fault + where for offset, fault in chunk.faults.items()}
                yield Chunk(first + chunk.start, conform(chunk.batch, plan.schema), faults)
                if not wanted_here(end, planned.rows):
                    return
        # The next run checks the content, and so tells an edit from a `touch` or a cut connection.
        raise Incomplete(f"{self._path(planned.name)} changed or ended early while it was read")

    def _scan(self, name: str) -> tuple[InputFile, Scan[Any]]:
        _, fingerprint = self._fingerprint(name)
        with self._open(name) as file:
            scan = self._format.scan(file)
        return InputFile(name, self._listing.sizes[name], scan.counts.rows, fingerprint), scan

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


def _stamp(file: BinaryIO) -> _Stamp:
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, OSError):  # The file is not local.
        return None
    return status.st_size, status.st_mtime_ns


def _overlapping(plan: InputPlan, wanted: Wanted) -> Iterator[tuple[int, InputFile]]:
    """Yields each file that holds a wanted row, with the index of its first row."""
    first = 0
    for file in plan.files or ():
        if file.rows and wanted(first, first + file.rows):
            yield first, file
        first += file.rows
