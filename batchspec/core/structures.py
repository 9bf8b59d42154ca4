"""From a JSON schema, a regular expression or a list of choices to an llguidance grammar."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from batchspec.core.errors import BatchspecError

# By default, text that the grammar dictates must be spelled as the tokenizer would spell it. That
# can be an EOS, an added token, or other text after normalisation.
_HEADER = '%llguidance {"no_forcing": true}\nstart: '
# They replace a schema's own `x-guidance`. Whitespace is fixed, so a model cannot loop on it.
_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'nrbtf\\"',  # with \u, an extra key could spell a typed one
}
_ABOUT_OUR_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)
_EXACT = 2**53  # llguidance holds a schema's numbers as doubles


@lru_cache(256)
def grammar_of(name: str, structure: str | Sequence[str]) -> str:
    """`name` is the sampling setting, and `structure` its stored value."""
    try:
        if not isinstance(structure, str):
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structure)
            grammar = f"{_HEADER}CHOICE\nCHOICE: {choices}"
        elif name == "regex":
            grammar = f"{_HEADER}/{regex_to_lark(structure, use_ascii='dws')}/"
        else:
            schema = json.loads(structure, object_hook=_enforceable)
            grammar = f"{_HEADER}%json {json.dumps(schema | {'x-guidance': _JSON})}"
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        problems = [str(error)]
    if problems:
        raise unsupported(name, problems[0])
    return grammar


def unsupported(name: str, problem: str) -> BatchspecError:
    problem = _ABOUT_OUR_GRAMMAR.sub("", problem)
    if "coerce_one_of" in problem:  # its advice names an option that could give invalid rows
        problem = "oneOf needs alternatives that plainly exclude each other; use anyOf"
    return BatchspecError(f"sampling.{name} is not supported: {problem.strip()}")


def _enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses what llguidance would accept and then not hold to."""

    def numbers(*keys: str) -> list[float]:
        values = (schema.get(key) for key in keys)
        flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
        return [x for x in flat if isinstance(x, int | float)]

    forced: list[float] = [abs(x) for x in numbers("const", "enum") if isinstance(x, int)]
    forced += numbers("minimum", "exclusiveMinimum")
    forced += [-x for x in numbers("maximum", "exclusiveMaximum")]
    if max(forced, default=0) >= _EXACT:
        raise ValueError("it requires a number of 2**53 or more, which would be rounded")
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if max(numbers("minProperties"), default=0) > max(1, len(required)):
        raise ValueError("minProperties could be met by repeating a key; use required")
    return schema
