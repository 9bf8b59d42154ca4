"""Where a job's rows come from, and how to read a file that is ambiguous."""

from dataclasses import dataclass

from batchspec.errors import BatchspecError
from batchspec.options import MAX_ROWS, check_whole


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    path: str | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    limit: int | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_lines: int | None = None

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.dataset):
            raise BatchspecError("set one of input.path and input.dataset")
        for name in ("subset", "split", "revision"):
            if self.path and getattr(self, name) is not None:
                raise BatchspecError(f"input.{name} applies to input.dataset, not to input.path")
        check_whole("input.limit", self.limit, 0, MAX_ROWS, None)
