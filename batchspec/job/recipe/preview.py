"""Runs a recipe up to its first call, which needs no weights."""

from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import replace

from batchspec.core.completion import Completion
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
    steps = RecipeRunner(recipe, prompter, recorder).run(rows)
    errors = {c.row_index: c.error for progress in steps for _, c in progress.completions}
    for work in rows:
        if call := recorder.first.get(work.row_index):
            yield replace(work, prompt=call.prompt, sampling=call.sampling)
        else:
            yield replace(work, prompt=RowError(e) if (e := errors[work.row_index]) else [])


class _Recorder:
    """Stands in for the engine, and fails every call."""

    def __init__(self) -> None:
        self.first: dict[int, Work[Call]] = {}

    def run(self, source: Iterable[Work[Call] | None]) -> Generator[Progress[Call], None, None]:
        for work in source:
            failed = []
            if work is not None:
                self.first.setdefault(work.row_index, work)
                row, error = work.row_index, "preview: nothing is generated"
                failure = Completion(
                    row_index=row, sample_index=0, finish_reason="error", error=error
                )
                failed.append((work.tag, failure))
            yield Progress(failed, 0, 0)

    def cancel(self, tags: Container[Call]) -> None:
        """No call outlasts its step."""
