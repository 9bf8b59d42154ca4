"""The counts that a dataset card shows."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc


def row_counts(rows: pa.RecordBatch | pa.Table) -> dict[str, int]:
    """Counts rows under the names that a part's footer uses."""
    reasons = Counter(rows["finish_reason"].to_pylist())
    return {
        "rows": len(rows),
        "errors": reasons["error"],
        "capped": reasons["length"],
        "rejected": reasons["rejected"],
        "completion_tokens": pc.sum(rows["completion_tokens"], min_count=0).as_py(),
    }
