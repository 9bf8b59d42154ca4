"""From a JSON schema, a regular expression or a list of choices to an llguidance grammar."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from batchspec.errors import BatchspecError

# They override a schema's own `x-guidance`. Whitespace is fixed, so a model cannot loop on it, and
# no keyword is skipped or approximated.
_JSON: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


@lru_cache(256)
def grammar_of(name: str, structure: str | Sequence[str]) -> str:
    """`name` is the sampling setting, and `structure` its stored value."""
    try:
        if not isinstance(structure, str):
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structure)
            grammar = f"start: CHOICE\nCHOICE: {choices}"
        elif name == "regex":
            grammar = f"start: /{regex_to_lark(structure, use_ascii='dws')}/"
        else:
            grammar = LLMatcher.grammar_from_json_schema(structure, overrides=_JSON)
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        problems = [str(error)]
    if problems:
        raise unsupported(name, problems[0])
    return grammar


def unsupported(name: str, problem: str) -> BatchspecError:
    if problem.startswith("oneOf"):  # its advice names an option that could give invalid rows
        problem = "oneOf needs alternatives that plainly exclude each other; use anyOf"
    return BatchspecError(f"sampling.{name} is not supported: {problem.strip()}")
