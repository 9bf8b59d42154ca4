"""The counts of rows that a part's footer records, and that a dataset card shows."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

# Each finish reason but `stop` is counted, under this name.
REASON_COUNTS = {"error": "errors", "length": "capped", "rejected": "rejected"}
COUNTS = ("rows", "errors", "capped", "completion_tokens", "rejected")


def row_counts(rows: pa.RecordBatch | pa.Table) -> dict[str, int]:
    """Gives a value for each of `COUNTS`."""
    reasons = Counter(rows["finish_reason"].to_pylist())
    tokens = pc.sum(rows["completion_tokens"], min_count=0).as_py()
    by_reason = {name: reasons[reason] for reason, name in REASON_COUNTS.items()}
    return {"rows": len(rows), "completion_tokens": tokens, **by_reason}
