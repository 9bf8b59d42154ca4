"""Turns finished rows into a shard's next Parquet part, and commits it."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchspec.core.completion import Completion, Record
from batchspec.core.errors import Incomplete
from batchspec.core.work import Progress
from batchspec.output.checksum import BLANK, seal
from batchspec.output.counts import COUNTS, row_counts
from batchspec.output.durable import staging_path
from batchspec.output.folder import FOOTER_KEY, OutputFolder
from batchspec.output.manifest import FORMAT_VERSION
from batchspec.output.schema import InputRow, OutputColumns
from batchspec.output.timeline import Timeline

# These sizes measure Arrow data in memory. They bound memory, and keep 32-bit string offsets from
# overflowing.
_BUFFER_ROWS = 256
_BUFFER_BYTES = 16 * 2**20
_ROW_GROUP_BYTES = 16 * 2**20


class PartWriter:
    def __init__(
        self,
        folder: OutputFolder,
        columns: OutputColumns,
        shard: int,
        next_part: int,
        flush_seconds: float,
        provenance: Mapping[str, object],  # This goes into every part's footer.
        after_commit: Callable[[], None] = lambda: None,
        before_commit: Callable[[], None] = lambda: None,  # It raises to prevent the commit.
    ) -> None:
        self._folder, self._columns, self._shard, self._number = folder, columns, shard, next_part
        self._flush_seconds, self._provenance = flush_seconds, provenance
        self._buffer: list[tuple[InputRow, Completion]] = []
        self._buffer_bytes = 0
        self._group: list[pa.Table] = []
        self._group_bytes = 0
        self._part: _StagedPart | None = None
        self._oldest: float | None = None  # when the oldest uncommitted row arrived
        self._timeline, self._after_commit = Timeline(time.time()), after_commit
        self._before_commit = before_commit

    @property
    def seconds_left(self) -> float:
        """The time until a commit must begin. A tenth of `flush_seconds` is left for the commit."""
        if self._oldest is None:
            return float("inf")
        return self._oldest + 0.9 * self._flush_seconds - time.monotonic()

    def count_step(self, progress: Progress[InputRow]) -> None:
        self._timeline.add(time.time(), progress.tokens, progress.steps, progress.training)

    def add(self, row: InputRow, completion: Completion) -> None:
        self._oldest = self._oldest or time.monotonic()
        self._buffer.append((row, completion))
        self._buffer_bytes += row.size + 8 * _numbers_in(completion)
        self._buffer_bytes += completion.nbytes if isinstance(completion, Record) else 0
        if len(self._buffer) >= _BUFFER_ROWS or self._buffer_bytes >= _BUFFER_BYTES:
            self._flush_buffer()

    def add_table(self, table: pa.Table) -> None:
        """Add rows that already have the output's schema."""
        self._oldest = self._oldest or time.monotonic()
        self._group.append(table)
        self._group_bytes += table.nbytes
        part_bytes = self._folder.store.part_bytes
        if self._group_bytes >= _ROW_GROUP_BYTES and self._write_group().size >= part_bytes:
            self.commit()

    def commit(self) -> None:
        if self._buffer:
            self._flush_buffer()
        if self._group:
            self._write_group()
        if (part := self._part) is None:
            return
        now, target = time.time(), self._folder.part_path(self._shard, self._number)
        timeline = self._timeline
        times = {"started": timeline.started, "ended": now, **timeline.footer_fields(now)}
        # The part is already staged. So if the folder is replaced after this check, the staged
        # file goes with it, and cannot be published into the new one.
        self._before_commit()
        part.close({"shard": self._shard, **times, **self._provenance})
        # Whoever commits part k has read parts 0 to k-1, so no row can be committed twice.
        if not self._folder.store.publish(part.path, f"data/{target.name}"):
            raise Incomplete(
                f"another task is running this shard: it committed {target.name} first"
            )
        self._part, self._oldest, self._timeline = None, None, Timeline(now, timeline.in_training)
        self._sweep_staging()
        self._number += 1
        self._after_commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drop what is not committed."""
        if self._part is not None:
            self._part.discard()

    def _flush_buffer(self) -> None:
        rows, completions = zip(*self._buffer, strict=True)
        self._buffer, self._buffer_bytes = [], 0
        self.add_table(self._columns.table(rows, completions))

    def _write_group(self) -> "_StagedPart":
        if self._part is None:
            name = self._folder.part_path(self._shard, self._number).stem
            self._part = _StagedPart(staging_path(self._folder.staging, name), self._columns.schema)
        self._part.write(pa.concat_tables(self._group))
        self._group, self._group_bytes = [], 0
        return self._part

    def _sweep_staging(self) -> None:
        """Remove what other tasks staged for parts now committed: it can never be published."""
        name = self._folder.part_path(self._shard, self._number).stem
        for stale in self._folder.staging.glob(f"part-{self._shard:05d}-*.tmp"):
            if stale.name.partition(".")[0] <= name:
                stale.unlink(missing_ok=True)


def _numbers_in(completion: Completion) -> int:
    flat = (completion.token_ids, completion.logprobs, completion.prompt_logprobs)
    nested = (completion.top_token_ids, completion.top_logprobs)
    lists = [*flat, *(inner for outer in nested for inner in outer or ())]
    return sum(len(values) for values in lists if values)


class _StagedPart:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.size = path, 0
        self._writer = pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True)
        self._totals = Counter(dict.fromkeys(COUNTS, 0))
        self._row_indices: list[int] = []  # the least and the greatest row index

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(table)
        self.size += table.nbytes
        self._totals.update(row_counts(table))
        bounds = [*self._row_indices, *pc.min_max(table["row_index"]).as_py().values()]
        self._row_indices = [min(bounds), max(bounds)]

    def close(self, facts: Mapping[str, object]) -> None:
        footer = {"format_version": FORMAT_VERSION, "row_index": self._row_indices}
        self._writer.add_key_value_metadata(
            {FOOTER_KEY: json.dumps({**footer, **self._totals, **facts, "checksum": BLANK})}
        )
        self._writer.close()
        seal(self.path)

    def discard(self) -> None:
        with suppress(OSError):  # the disk may be full
            self._writer.close()
        self.path.unlink(missing_ok=True)
