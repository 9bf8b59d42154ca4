"""How one field's values are distributed, in memory that does not grow with their number."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchspec.output.report.fields import is_number, is_text

# A field with more values than this, or with a longer one, is not counted value by value.
_MOST_VALUES, _LONGEST_LABEL = 1000, 120
SHOWN_VALUES = 12
_SAMPLE = 20_000


class Distribution:
    def __init__(self, kind: pa.DataType, choices: Sequence[str] | None = None) -> None:
        """A field that is known to be one of `choices` shows even those that were never chosen."""
        self.kind, self.is_choice = kind, choices is not None
        self.present = self.missing = 0
        self.counts: Counter[Any] | None = Counter(dict.fromkeys(choices or (), 0))
        # These cover the finite numbers. The sample is of those that drew the lowest keys.
        self.finite, self.total, self.least, self.most = 0, 0.0, np.inf, -np.inf
        self.sample, self._keys, self._random = np.zeros(0), np.zeros(0), np.random.default_rng(0)

    def add(self, values: pa.Array) -> None:
        self.missing += values.null_count
        values = values.drop_null()
        self.present += len(values)
        if is_number(self.kind):
            self._add_numbers(np.asarray(values).astype(float))
        if self.counts is None or not len(values):
            return
        longest = pc.max(pc.binary_length(values)).as_py() if is_text(self.kind) else 0
        if pa.types.is_floating(self.kind) or (longest > _LONGEST_LABEL and not self.is_choice):
            self.counts = None
            return
        found, counts = pc.value_counts(values).flatten()
        self.counts.update(dict(zip(found.to_pylist(), counts.to_pylist(), strict=True)))
        if len(self.counts) > _MOST_VALUES:
            self.counts = None

    @property
    def is_categorical(self) -> bool:
        """Whether the values are few labels, as opposed to measurements or free text."""
        if self.counts is None:
            return False
        if self.is_choice or len(self.counts) <= SHOWN_VALUES:
            return True
        return is_text(self.kind) and self.present >= 2 * len(self.counts)

    def bars(self) -> list[tuple[str, int]]:
        """The labels and their counts: texts by frequency, and other values in their own order."""
        assert self.counts is not None
        if not is_text(self.kind):
            return [(json.dumps(value), count) for value, count in sorted(self.counts.items())]
        return sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))[:SHOWN_VALUES]

    def _add_numbers(self, numbers: np.ndarray) -> None:
        numbers = numbers[np.isfinite(numbers)]
        self.finite, self.total = self.finite + len(numbers), self.total + sum(numbers.tolist())
        self.least, self.most = numbers.min(initial=self.least), numbers.max(initial=self.most)
        keys = np.r_[self._keys, self._random.random(len(numbers))]
        kept = np.argpartition(keys, _SAMPLE)[:_SAMPLE] if len(keys) > _SAMPLE else slice(None)
        self.sample, self._keys = np.r_[self.sample, numbers][kept], keys[kept]
