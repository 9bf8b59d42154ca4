"""The output folder. Its committed parts are the only record of progress."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchspec.core.errors import BatchspecError
from batchspec.core.output_names import MANIFEST
from batchspec.output.durable import publish_text, sync_folder
from batchspec.output.manifest import Manifest
from batchspec.output.shards import Ledger, Shard

FOOTER_KEY = b"batchspec"
_PART = re.compile(r"part-(\d{5})-(\d{6,})\.parquet")
_STREAM_END = "stream_end.json"


@dataclass(frozen=True)
class Committed:
    """What one shard's parts hold."""

    ledger: Ledger
    footers: list[dict[str, Any]]
    next_part: int
    counted: bool  # whether the row count is known; it is not until a stream's end is seen

    def total(self, count: str) -> int:
        return sum(footer.get(count, 0) for footer in self.footers)

    @property
    def missing(self) -> int:
        return len(self.ledger.rows) * self.ledger.samples - self.ledger.done


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data, self.staging, self.logs = path / "data", path / "staging", path / "logs"

    def manifest(self) -> Manifest | None:
        file = self.path / MANIFEST
        if self.path.exists() and not self.path.is_dir():
            raise BatchspecError(f"output.dir={self.path} is a file")
        # The parts are listed before the manifest is read. A part is only ever committed after the
        # manifest, so parts that were listed without one cannot be a concurrent task's.
        occupied = self.data.is_dir() and any(self.data.iterdir())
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

    def create(self) -> None:
        try:
            for folder in (self.data, self.staging, self.logs):
                folder.mkdir(parents=True, exist_ok=True)
        except FileNotFoundError as error:
            raise BatchspecError(f"cannot create output.dir: {error}") from error
        sync_folder(self.path.parent)

    def publish_manifest(self, manifest: Manifest) -> Manifest:
        """Returns the manifest in force: another task's, if that one came first."""
        file = self.path / MANIFEST
        publish_text(manifest.to_json(), self.staging, file)
        return Manifest.from_json(file.read_bytes(), str(file))

    def stream_length(self) -> int | None:
        path = self.path / _STREAM_END
        try:
            return int(json.loads(path.read_bytes())["rows"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise BatchspecError(f"{path} is damaged; delete it, and run the job again") from None

    def record_stream_length(self, rows: int) -> None:
        publish_text(json.dumps({"rows": rows}), self.staging, self.path / _STREAM_END)
        if self.stream_length() != rows:
            raise BatchspecError(
                f"the input stream has {rows} rows now, but had {self.stream_length()} before"
            )

    def part_path(self, shard: int, number: int) -> Path:
        return self.data / f"part-{shard:05d}-{number:06d}.parquet"

    def list_parts(self) -> tuple[dict[int, list[int]], list[str]]:
        """Each shard's part numbers in order, and the names of any other files."""
        numbers, others = defaultdict(list), []
        for name in sorted(os.listdir(self.data)) if self.data.is_dir() else []:
            if match := _PART.fullmatch(name):
                numbers[int(match[1])].append(int(match[2]))
            else:
                others.append(name)
        return numbers, others

    def committed(
        self, manifest: Manifest, shard: Shard, listed: Iterable[int] | None = None
    ) -> Committed:
        listed = self.list_parts()[0][shard.index] if listed is None else listed
        streamed = self.stream_length()
        ledger = Ledger(manifest.rows_of(shard, streamed), manifest.samples)
        footers, next_part = [], max(listed, default=-1) + 1
        # A listing made while another task commits can skip a name, so every lower one is tried.
        for path in (self.part_path(shard.index, number) for number in range(next_part)):
            if path.exists():
                footers.append(_read_part(path, ledger))
        counted = manifest.input.rows is not None or streamed is not None
        return Committed(ledger, footers, next_part, counted)

    def parts(self) -> list[Path]:
        listed = self.list_parts()[0].items()
        return [self.part_path(shard, number) for shard, numbers in listed for number in numbers]


def read_footer(part: pq.ParquetFile) -> dict[str, Any]:
    """A part's batchspec metadata, which is empty if another tool has rewritten the part."""
    return dict(json.loads((part.metadata.metadata or {}).get(FOOTER_KEY, "{}")))


@contextmanager
def open_part(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as part:
            yield part
    except (OSError, KeyError, pa.ArrowException) as error:
        if getattr(error, "errno", None):  # the filesystem failed, not the file
            raise
        raise BatchspecError(
            f"{path} is damaged ({error}); delete it, and its rows will be generated again"
        ) from error


def indices(batch: pa.RecordBatch) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return np.asarray(batch["row_index"], np.int64), np.asarray(batch["sample_index"], np.int64)


def _read_part(path: Path, ledger: Ledger) -> dict[str, Any]:
    with open_part(path) as part:
        for batch in part.iter_batches(columns=["row_index", "sample_index"], use_threads=False):
            ledger.add(*indices(batch))
        return read_footer(part)
