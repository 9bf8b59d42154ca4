"""A row's own sampling settings."""

from collections.abc import Mapping
from dataclasses import fields

from batchspec.errors import BatchspecError
from batchspec.sampling import Sampling

SETTINGS = tuple(field.name for field in fields(Sampling) if field.name != "n")


def setting_columns(given: object) -> dict[str, str]:
    """Checks `sampling.columns`. A null entry is dropped, which undoes a job file's."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise BatchspecError(
            f"sampling.columns must map settings to columns, like {{temperature: temp}}, "
            f"not {given!r}"
        )
    for setting, column in given.items():
        if setting == "n":
            raise BatchspecError("sampling.columns: n cannot vary by row; set sampling.n")
        if setting not in SETTINGS:
            raise BatchspecError(
                f"sampling.columns: {setting!r} is not one of the settings {', '.join(SETTINGS)}"
            )
        if not isinstance(column, str | None):
            raise BatchspecError(
                f"sampling.columns.{setting} must name a column, but it reads as {column!r}. "
                "Put it in quotes."
            )
    return {setting: column for setting, column in given.items() if column is not None}
