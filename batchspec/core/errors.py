"""The errors that a user can fix. Each message names the cause."""

import re

EXIT_REFUSED = 2
EXIT_INCOMPLETE = 75  # This is EX_TEMPFAIL in sysexits.h.
_LONGEST_CAUSE = 400  # A message is cut here, since it may quote a cell of any size.


class BatchspecError(ValueError):
    """A setting, model or input that batchspec refuses."""


class RowError(Exception):
    """One row cannot be generated. It becomes an error row, and the job goes on.

    Its text is a code, a colon, and the cause.
    """


class Incomplete(Exception):
    """The job stopped early through no fault of its settings. Running it again continues it."""


def error_code(error: str) -> str:
    return error.partition(":")[0]


def bad_settings(refusal: BatchspecError) -> RowError:
    """Turns the refusal of a per-row setting into an error of that row, not of the job."""
    # A row's settings have no `sampling.` prefix. Advice to set the job's sampling.n keeps it.
    text = re.sub(r"sampling\.(?!n=)", "", str(refusal))
    cut = "..." * (len(text) > _LONGEST_CAUSE)
    return RowError(f"bad_settings: {text[:_LONGEST_CAUSE]}{cut}")


def prompt_too_long(size: str, context: int) -> RowError:
    return RowError(f"prompt_too_long: {size} leave no room in the model's context of {context}")


def foreign_token(prompt: list[int], vocab: int) -> RowError | None:
    """Returns an error if the prompt holds a token id outside the vocabulary."""
    if min(prompt) >= 0 and max(prompt) < vocab:
        return None
    return RowError(f"bad_prompt: a token id is outside the vocabulary of {vocab}")
