"""The errors that a user can fix. Each message names the cause."""

EXIT_REFUSED = 2
EXIT_INCOMPLETE = 75  # EX_TEMPFAIL


class BatchspecError(ValueError):
    """A setting, model or input that batchspec refuses."""


class RowError(Exception):
    """One row cannot be generated. It becomes an error row, and the job goes on."""


class Incomplete(Exception):
    """The job stopped early through no fault of its settings. Running it again continues it."""


def prompt_too_long(size: str, context: int) -> RowError:
    return RowError(f"prompt_too_long: {size} leave no room in the model's context of {context}")


def foreign_token(prompt: list[int], vocab: int) -> RowError | None:
    """The error of a prompt that has an id which the model lacks."""
    if min(prompt) >= 0 and max(prompt) < vocab:
        return None
    return RowError(f"bad_prompt: a token id is outside the vocabulary of {vocab}")
