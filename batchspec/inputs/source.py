"""A job's input: planned by the first task, then checked and read by all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fsspec.implementations.local import LocalFileSystem

from batchspec.inputs.dataset import DatasetSource
from batchspec.inputs.files import Files
from batchspec.inputs.formats.base import Chunk, Wanted
from batchspec.inputs.listing import is_saved_dataset, list_files
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputPlan


class Source(Protocol):
    def plan(self) -> InputPlan: ...

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        """How the input is not what was planned, checking content where it holds `rows`."""
        ...

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        """At least the wanted rows, in order. A stream yields every row."""
        ...


def open_source(options: InputOptions, output: Path, columns: Sequence[str]) -> Source:
    """`columns` are those that the prompt needs, by the names that the user gave them."""
    if options.dataset and is_saved_dataset(LocalFileSystem(), options.dataset):
        # `datasets` itself would read such a folder's metadata as rows.
        options.refuse("subset", "revision", reason="does not apply to a save_to_disk folder")
        options = replace(options, path=options.dataset, dataset=None)
    if options.path:
        return Files(list_files(options, output), options, columns)
    return DatasetSource(options, columns)
