"""Reads the counts in an output folder's dataset card."""

import re
from pathlib import Path


def card_counts(out="out"):
    """Rows, stop, length, error, tokens and any kept rows; None if the job is incomplete."""
    text = Path(out, "README.md").read_text()
    counts = [int(n.replace(",", "")) for n in re.findall(r"\| ([\d,]+) \|\n", text)]
    assert bool(counts) != ("The job is incomplete" in text)
    return counts or None
