"""Loads a recipe's function from the file that the job's config names."""

import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa

from batchspec.config.recipe import RecipeOptions
from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError
from batchspec.job.recipe.calls import CALL_COUNTS
from batchspec.job.recipe.columns import ReturnType

_SPARE_NAME = "batchspec_recipe"
_MARK = "__batchspec_recipe__"  # A module with this attribute is a recipe that was loaded earlier.


@dataclass(frozen=True)
class Recipe:
    options: RecipeOptions
    path: str  # This is absolute, as in a traceback.
    function: Callable[..., Awaitable[object]]
    returns: ReturnType
    source_digest: str

    @classmethod
    def load(cls, options: RecipeOptions, reasoning: bool) -> "Recipe":
        """Runs the file. What runs is the very text that is pinned, never cached bytecode."""
        file, name = options.location
        path = Path(file).absolute()
        try:
            source = decode_source(path.read_bytes())
        except (OSError, SyntaxError, UnicodeError) as error:
            raise BatchspecError(f"cannot read recipe.function's file {file}: {error}") from None
        module = _execute(source, path)
        function = getattr(module, name, None)
        if not inspect.iscoroutinefunction(function):
            others = [key for key, x in vars(module).items() if inspect.iscoroutinefunction(x)]
            raise BatchspecError(
                f"recipe.function: {file} has no `async def {name}`"
                + (f"; it has {', '.join(others)}" if others else "")
            )
        try:
            inspect.signature(function).bind("row", "generate", **options.args or {})
        except TypeError as error:
            raise BatchspecError(
                f"{name} is called as {name}(row, generate, **recipe.args), which fails: {error}"
            ) from None
        return cls(options, str(path), function, ReturnType(function, reasoning), digest(source))

    @property
    def fields(self) -> list[pa.Field]:
        return self.returns.fields + [pa.field(name, pa.int32()) for name in CALL_COUNTS]

    def describe(self, error: BaseException) -> str:
        """Names an exception, and the last line of the recipe's file that it passed."""
        return _describe(error, self.path)


def pinned_recipe(recipe: Recipe | None) -> dict[str, Any]:
    """The file may move. The columns are pinned too, since their types may be imported."""
    return {
        "recipe.function": recipe and recipe.options.location[1],
        "recipe.file": recipe and recipe.source_digest,
        "recipe.args": recipe and recipe.options.args,
        "recipe.columns": recipe and [f"{field.name}: {field.type}" for field in recipe.fields],
    }


def _execute(source: str, path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:  # It may import its neighbours.
        sys.path.append(str(path.parent))
    name = _module_name(path)
    module = sys.modules[name] = ModuleType(name)  # Dataclasses and pickle look for it there.
    vars(module).update({"__file__": str(path), _MARK: True})
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BatchspecError(f"cannot load {path.name}: {_describe(error, str(path))}") from None
    return module


def _module_name(path: Path) -> str:
    """The file's own name, by which a spawned process imports it, unless another module has it."""
    name, loaded = path.stem, sys.modules.get(path.stem)
    found = PathFinder.find_spec(name) if name.isidentifier() else None
    free = name not in sys.stdlib_module_names and (loaded is None or hasattr(loaded, _MARK))
    return name if free and found and found.origin == str(path) else _SPARE_NAME


def _describe(error: BaseException, path: str) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == path]
    if not lines and error.__cause__:  # A decorator, such as tenacity's, has wrapped it.
        return _describe(error.__cause__, path)
    where = f" ({Path(path).name}, line {lines[-1]})" if lines else ""
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text.removeprefix(f'{type(error).__module__}.'):.400}{where}"
