"""Stops a job whose rows nearly all fail, before it fills a cluster's queue with errors."""

from collections import Counter
from collections.abc import Iterable

from batchspec.core.errors import BatchspecError, error_code

EVIDENCE_ROWS = 200  # a run of bad rows at the start of a good input must not stop the job
_FEWEST_ROWS = 20  # in a smaller job, error rows are easy enough to read


class ErrorGuard:
    def __init__(
        self, max_rate: float, job_rows: int, samples: int = 1, rows: int = 0, errors: int = 0
    ) -> None:
        """`job_rows` counts input rows; `rows` and `errors` the shard's committed output rows."""
        self._max_rate, self._rows, self._errors = max_rate, rows, errors
        self._enough = samples * max(_FEWEST_ROWS, min(EVIDENCE_ROWS, job_rows))
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def check(self, outcomes: Iterable[tuple[int, str | None]], running: int = 0) -> None:
        """Count finished rows, each a row index and its error.

        Running rows count as good: errors come at once, while completions take many steps.
        """
        for row, error in outcomes:
            self._rows += 1
            if error is not None:
                code = error_code(error)
                self._errors += 1
                self._causes[code] += 1
                self._examples.setdefault(code, f"row {row}: {error}")
        seen = self._rows + running
        if self._causes and seen >= self._enough and self._errors > self._max_rate * seen:
            code, _ = self._causes.most_common(1)[0]
            raise BatchspecError(
                f"stopped early, because {self._errors:,} of the first {seen:,} rows fail, most "
                f"like {self._examples[code]}. To write them as error rows anyway, set "
                "output.max_error_rate=1."
            )
