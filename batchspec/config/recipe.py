"""The settings of the two jobs that write columns of their own: a recipe, and scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from batchspec.config.shipped import shipped_config
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import (
    NON_EMPTY,
    POSITIVE,
    PathText,
    Rule,
    Syntax,
    Text,
    tuple_of,
    validate,
    whole,
)
from batchspec.text.chat.arguments import check_recordable

# These list the keys that a kind of job refuses. An entry stands for every key that starts with it.
_FOR_ANSWERS = ("output.token_ids", "output.logprobs", "output.top_logprobs")
_OF_COMPLETIONS = ("output.tool_calls", "output.messages", "output.parse_json")
_NOT_FOR_RECIPES = (
    *("prompt.column", "prompt.template", "prompt.parse_json", "prompt.truncate"),
    *("sampling.columns", "output.prompt", *_FOR_ANSWERS, *_OF_COMPLETIONS),
)
_NOT_FOR_SCORING = ("sampling.", "recipe.", "output.reasoning", *_OF_COMPLETIONS)
_ARGS = Rule(
    "a mapping of names to values",
    Mapping,
    holds=lambda args: all(isinstance(name, str) for name in args),
    after=lambda args: dict(args) or None,
)
LABELS = tuple_of(
    "a list of two or more different non-empty strings",
    NON_EMPTY,
    holds=lambda labels: len(set(labels)) == len(labels) > 1,
)


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    function: PathText
    args: Annotated[Mapping[str, Any] | None, _ARGS, Syntax.MAPPING]
    timeout_seconds: Annotated[float, POSITIVE]
    max_calls: Annotated[int, whole(1, 2**31 - 1)]
    concurrency: Annotated[int, whole(1, 10**6)]

    def __post_init__(self) -> None:
        validate(self, "recipe")
        file, name = self.location
        if not (file.endswith(".py") and name.isidentifier()):
            raise BatchspecError(
                f"recipe.function must be like recipes.py:solve, not {self.function!r}"
            )
        check_recordable(self.args or {}, "recipe.args")

    @property
    def location(self) -> tuple[str, str]:
        """The file, and the function's name in it."""
        file, _, name = self.function.rpartition(":")
        return file, name


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    column: Text | None
    choices: Annotated[Sequence[str] | None, LABELS, Syntax.TEXT_LIST]

    def __post_init__(self) -> None:
        validate(self, "score")


def recipe_options(settings: Mapping[str, Any]) -> RecipeOptions | None:
    changed = _changed(settings)
    if settings["recipe"]["function"] is None:
        _refuse(changed, ("recipe.",), "needs recipe.function")
        return None
    _refuse(changed, _NOT_FOR_RECIPES, "does not apply to a recipe, whose function decides that")
    if settings["input"]["format"] == "openai":
        raise BatchspecError("a recipe reads columns; for an OpenAI batch, set input.format=jsonl")
    if not (settings["prompt"]["tools"] or ".json").lower().endswith(".json"):
        raise BatchspecError("a recipe passes a row's own tools itself, as generate(..., tools=)")
    return RecipeOptions(**settings["recipe"])


def score_options(settings: Mapping[str, Any]) -> ScoreOptions | None:
    if all(value is None for value in settings["score"].values()):
        return None
    changed = [key for key in _changed(settings) if key != "sampling.seed"]  # Templates use it.
    reason = "does not apply to command=score, which generates nothing; '~SECTION' resets a section"
    _refuse(changed, _NOT_FOR_SCORING, reason)
    if settings["input"]["format"] == "openai":
        raise BatchspecError("command=score reads columns, not an OpenAI batch")
    if settings["score"]["column"] is None:
        _refuse(changed, _FOR_ANSWERS, "describes an answer, so it needs score.column")
    return ScoreOptions(**settings["score"])


def check_command(settings: Mapping[str, Any], command: str) -> None:
    """`generate` and `score` start the same kind of job, and each refuses the other's."""
    given = [f"score.{name}" for name, value in settings["score"].items() if value is not None]
    if command == "score" and not given:
        raise BatchspecError("command=score needs score.column, score.choices or both")
    if command != "score":
        _refuse(given, ("score.",), "applies only to command=score")


def _changed(settings: Mapping[str, Any]) -> list[str]:
    """The keys, outside the config groups, that differ from their defaults."""
    return [
        f"{section}.{name}"
        for section in ("prompt", "sampling", "recipe", "score", "output")
        for name, default in shipped_config("config")[section].items()
        if settings[section][name] not in (default, None)
    ]


def _refuse(keys: Sequence[str], prefixes: tuple[str, ...], reason: str) -> None:
    if key := next((key for key in keys if key.startswith(prefixes)), None):
        raise BatchspecError(f"{key} {reason}")
