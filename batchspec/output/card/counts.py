"""The counts that a dataset card shows."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc


def row_counts(rows: pa.RecordBatch | pa.Table) -> dict[str, int]:
    """Counts rows under the names that a part's footer uses."""
    reasons = Counter(rows["finish_reason"].to_pylist())
    has_tokens = "completion_tokens" in rows.schema.names
    tokens = pc.sum(rows["completion_tokens"], min_count=0).as_py() if has_tokens else 0
    return {
        "rows": len(rows),
        "errors": reasons["error"],
        "capped": reasons["length"],
        "rejected": reasons["rejected"],
        "completion_tokens": tokens,
    }
