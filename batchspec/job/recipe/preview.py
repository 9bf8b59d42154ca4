"""Runs a recipe up to its first call, which needs no weights."""

from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from batchspec.core.errors import RowError
from batchspec.core.work import Progress, Work
from batchspec.engine.call_queue import Call
from batchspec.job.recipe.generate import Prompter
from batchspec.job.recipe.load import Recipe
from batchspec.job.recipe.runner import RecipeRunner
from batchspec.output.schema import InputRow


def first_calls(
    recipe: Recipe, prompter: Prompter, rows: Iterable[Work[InputRow]]
) -> Iterator[Work[InputRow]]:
    """Yields each row's first call. A row that ends without one has its error or no prompt."""
    recorder, rows = _Recorder(), [replace(work, samples=work.samples[:1]) for work in rows]
    recipe = replace(recipe, options=replace(recipe.options, concurrency=max(len(rows), 1)))
    errors: dict[int, str | None] = {}
    with closing(RecipeRunner(recipe, prompter, recorder).run(rows)) as steps:
        for progress in steps:
            errors |= {c.row_index: c.error for _, c in progress.completions}
            if len(errors.keys() | recorder.first.keys()) == len(rows):
                break
    for work in rows:
        if call := recorder.first.get(work.row_index):
            yield replace(work, prompt=call.prompt, sampling=call.sampling)
        else:
            yield replace(work, prompt=RowError(e) if (e := errors[work.row_index]) else [])


class _Recorder:
    """Stands in for the engine, and answers no call, so that no recipe goes on to its tools."""

    def __init__(self) -> None:
        self.first: dict[int, Work[Call]] = {}

    def run(self, source: Iterable[Work[Call] | None]) -> Generator[Progress[Call], None, None]:
        for work in source:
            if work is not None:
                self.first.setdefault(work.row_index, work)
            yield Progress([], 0, 0)

    def cancel(self, tags: Container[Call]) -> None:
        """No call holds anything."""
