"""The text of the `error` column: a code, a colon, and the cause."""

import re

from batchspec.errors import BatchspecError, RowError

_LONGEST_CAUSE = 400  # it may quote a cell of any size


def error_code(error: str) -> str:
    return error.partition(":")[0]


def bad_settings(refusal: BatchspecError) -> RowError:
    """What would refuse a whole job fails only the row whose own setting it is."""
    text = re.sub(r"sampling\.(?!n=)", "", str(refusal))  # the row's own, not the job's keys
    cut = "..." * (len(text) > _LONGEST_CAUSE)
    return RowError(f"bad_settings: {text[:_LONGEST_CAUSE]}{cut}")
