"""A job's input source. The first task plans it, and every task checks and reads it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fsspec.implementations.local import LocalFileSystem

from batchspec.inputs.dataset import DatasetSource
from batchspec.inputs.files.listing import is_saved_dataset, list_files
from batchspec.inputs.files.source import FileSource
from batchspec.inputs.formats.base import Chunk, Wanted
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.rows import RowsSource


class Reader(Protocol):
    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        """Yields at least the wanted rows, as they are stored. A stream yields every row."""
        ...


class Source(Reader, Protocol):
    def plan(self) -> InputPlan: ...

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        """Lists the changes since `plan`. Content is checked only in the files that hold `rows`."""
        ...

    def extend(self, earlier: InputPlan) -> InputPlan:
        """Returns a plan in which the rows of another job's plan keep their numbers.

        Any new rows follow them. It raises AnotherInput if an old row has changed or is gone.
        """
        ...


def open_source(options: InputOptions, output: Path | str, columns: Sequence[str]) -> Source:
    """`columns` are the columns that the prompt needs, spelled as the user gave them."""
    if options.rows is not None:
        return RowsSource(options.rows)
    if options.dataset and is_saved_dataset(LocalFileSystem(), options.dataset):
        # `datasets` itself would read such a folder's metadata as rows.
        options.refuse("subset", "revision", reason="does not apply to a save_to_disk folder")
        options = replace(options, path=options.dataset, dataset=None)
    if options.path:
        return FileSource(list_files(options, output), options, columns)
    return DatasetSource(options, columns)
