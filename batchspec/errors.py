"""The errors that a user can fix. Each message names the cause."""


class BatchspecError(ValueError):
    """A setting, model or input that batchspec refuses."""


class RowError(Exception):
    """One row cannot be generated. It becomes an error row, and the job goes on."""


class Incomplete(Exception):
    """The job stopped early through no fault of its settings. Running it again continues it."""
