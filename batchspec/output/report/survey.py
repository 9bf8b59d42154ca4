"""Gathers the report's statistics in one pass, in memory that grows with parts, never with rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchspec.core.errors import error_code
from batchspec.output.folder import open_part, part_batches, read_footer
from batchspec.output.manifest import Manifest
from batchspec.output.report.cells import clipped
from batchspec.output.report.data import DataSurvey
from batchspec.output.report.examples import ExampleRows
from batchspec.output.report.throughput import Throughput
from batchspec.output.stores.location import Location

_COLUMNS = (
    *("row_index", "sample_index", "finish_reason", "error", "prompt_tokens", "completion_tokens"),
    *("num_steps", "num_draft_tokens", "acceptance_histogram"),
)
_BATCH_ROWS = 8192
_MOST_CODES, _EXAMPLES, _EXAMPLE_CHARACTERS = 30, 3, 400


@dataclass
class Failures:
    """The error rows of one code."""

    rows: int = 0
    examples: dict[str, int] = field(default_factory=dict)  # a message, and a row that has it


class Survey:
    def __init__(self, data: DataSurvey) -> None:
        self.data = data
        self.parts = self.kept_rows = 0
        self.reasons = Counter[str]()
        # These count rows by length, leaving out error rows.
        self.prompt_lengths, self.completion_lengths = Counter[int](), Counter[int]()
        self.failures = defaultdict[str, Failures](Failures)
        # The step counts leave out rows reused from an earlier job, whose drafter may differ.
        self.steps = self.drafts = 0
        self.steps_by_accepted = Counter[int]()
        self.provenance = defaultdict[str, set[str]](set)  # devices, drafters, libraries' versions
        self.device_seconds = defaultdict[str, float](float)  # summed over tasks, by device name
        self.throughput, self.examples = Throughput(), ExampleRows()

    def add(self, path: Location, manifest: Manifest) -> None:
        with open_part(path, manifest) as part:
            footer, first = read_footer(part), 0
            kept, results = "kept_from" in footer, self.data.columns(part.schema_arrow)
            for batch in part_batches(part, _BATCH_ROWS, [*_COLUMNS, *results]):
                self.data.add(path, first, batch, results)
                self._add_rows(batch)
                if not kept:
                    self._add_steps(batch)
                self.examples.offer(path, first, batch)
                first += len(batch)
        self.parts += 1
        if kept:
            self.kept_rows += first
        elif footer:
            self._add_footer(footer)

    def _add_rows(self, batch: pa.RecordBatch) -> None:
        self.reasons.update(_counts(batch["finish_reason"]))
        good = batch["error"].is_null()
        self.prompt_lengths.update(_counts(batch["prompt_tokens"].filter(good)))
        self.completion_lengths.update(_counts(batch["completion_tokens"].filter(good)))
        failed = batch.select(["row_index", "error"]).filter(pc.invert(good))
        for row, message in zip(*failed.to_pydict().values(), strict=True):
            code = clipped(error_code(message), 40)
            known = code in self.failures or len(self.failures) < _MOST_CODES
            failures = self.failures[code if known else "others"]
            failures.rows += 1
            if len(failures.examples) < _EXAMPLES:
                failures.examples.setdefault(clipped(message, _EXAMPLE_CHARACTERS), row)

    def _add_steps(self, batch: pa.RecordBatch) -> None:
        self.steps += pc.sum(batch["num_steps"], min_count=0).as_py()
        self.drafts += pc.sum(batch["num_draft_tokens"], min_count=0).as_py()
        histograms = batch["acceptance_histogram"]
        steps = np.asarray(histograms.flatten())
        lengths = np.asarray(pc.list_value_length(histograms).fill_null(0))
        slots = np.arange(len(steps)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        self.steps_by_accepted.update(dict(enumerate(map(int, np.bincount(slots, steps)))))

    def _add_footer(self, footer: dict[str, Any]) -> None:
        self.throughput.add(footer)
        seconds = max(footer["ended"] - footer["started"], 0)
        self.device_seconds[footer["gpu"]] += seconds * footer.get("gpus", 1)
        provenance = {"device": footer["gpu"], "drafter": footer["drafter"], **footer["versions"]}
        for name, value in provenance.items():
            if value is not None:
                self.provenance[name].add(value)


def _counts(column: pa.Array) -> dict[Any, int]:
    values, counts = pc.value_counts(column).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))
