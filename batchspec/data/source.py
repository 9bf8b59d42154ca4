"""A job's input: planned by the first task, then checked and read by all."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from batchspec.data.files import Files
from batchspec.data.formats.protocol import Chunk, Wanted
from batchspec.data.hub import DatasetSource
from batchspec.data.input_options import InputOptions
from batchspec.data.plan import InputPlan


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
    return PathSource(options.path, output) if options.path else DatasetSource(options)


class PathSource:
    def __init__(self, path: str, output: Path) -> None:
        self._files, self._sizes = Files.find(path, output)

    def plan(self) -> InputPlan:
        return self._files.plan(self._sizes)

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        return self._files.differences(plan, self._sizes, rows)

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        return self._files.read(plan, wanted)
