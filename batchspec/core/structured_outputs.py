"""Compiles a JSON schema, a regular expression or a list of choices to an llguidance grammar."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from batchspec.core.errors import BatchspecError

# By default, llguidance forces the tokenizer's own tokens for text that the grammar dictates. Those
# can be an EOS, an added token, or different text after normalisation, so forcing is turned off.
_HEADER = '%llguidance {"no_forcing": true}\n'
_START = "start: "
# These options replace a schema's `x-guidance`. Whitespace is fixed, so a model cannot loop on it.
_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # With \u escapes, an additional property could repeat a declared one's name and evade its type.
    "json_allowed_escapes": 'nrbtf\\"',
}
# llguidance's errors point into the generated grammar, which the user never sees.
_GRAMMAR_LOCATION = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)
_FLOAT_INTEGER_LIMIT = 2**53  # llguidance holds a schema's numbers as doubles.


@lru_cache(256)
def grammar_of(name: str, structure: str | Sequence[str]) -> str:
    """`name` is the sampling setting, and `structure` its stored value."""
    try:
        if not isinstance(structure, str):
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structure)
            grammar = f"{_HEADER}{_START}CHOICE\nCHOICE: {choices}"
        elif name == "regex":
            grammar = f"{_HEADER}{_START}/{regex_to_lark(structure, use_ascii='dws')}/"
        else:
            schema = json.loads(structure, object_hook=_enforceable)
            grammar = f"{_HEADER}{_START}%json {json.dumps(schema | {'x-guidance': _JSON})}"
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        problems = [str(error)]
    if problems:
        raise unsupported(name, problems[0])
    return grammar


def after_thinking(
    grammar: str, opening: int | None, closing: int | str, eos_ids: Sequence[int]
) -> str:
    """Extends a result of `grammar_of`, so that free thinking comes before its structure.

    `opening` is the token with which the model may start to think, or None if the prompt has
    already opened the block. `closing` is the closing tag's token, or its text if it has several.
    """
    if isinstance(closing, int):
        others = ",".join(map(str, sorted({closing, *eos_ids})))
        thinking = f"thinking: <[^{others}]>* <[{closing}]>"
    else:
        thinking = f"thinking[lazy]: /(?s:.*)/ {json.dumps(closing, ensure_ascii=False)}"
    block = "thinking GAP?" if opening is None else f"(<[{opening}]> thinking GAP?)?"
    structure = grammar.removeprefix(_HEADER + _START)
    return f"{_HEADER}start: {block} answer\n{thinking}\nGAP: /\\n\\n?/\nanswer: {structure}"


def in_final_channel(
    grammar: str,
    opening: Sequence[int] | None,
    closing: Sequence[int],
    channel: int,
    eos_ids: Sequence[int],
) -> str:
    """Extends a result of `grammar_of` to a Harmony turn: free analysis, then the final channel.

    `opening` and `closing` are the tokens of `HARMONY_TAGS`, and `channel` is `<|channel|>`.
    `opening` is None if the prompt has already opened the analysis.
    """

    def spelled(tokens: Sequence[int]) -> str:
        return " ".join(f"<[{token}]>" for token in tokens)

    others, at = ",".join(map(str, sorted({closing[0], *eos_ids}))), closing.index(channel)
    analysis = f"<[^{others}]>* {spelled(closing[:at])}"
    block = analysis if opening is None else f"({spelled(opening)} {analysis})?"
    structure = grammar.removeprefix(_HEADER + _START)
    return f"{_HEADER}start: {block} {spelled(closing[at:])} answer\nanswer: {structure}"


def unsupported(name: str, problem: str) -> BatchspecError:
    problem = _GRAMMAR_LOCATION.sub("", problem)
    if "coerce_one_of" in problem:  # llguidance suggests this option, which allows invalid output.
        problem = "oneOf needs alternatives that plainly exclude each other; use anyOf"
    return BatchspecError(f"sampling.{name} is not supported: {problem.strip()}")


def _enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses the schema keywords that llguidance would accept but fail to enforce."""

    def numbers(*keys: str) -> list[float]:
        values = (schema.get(key) for key in keys)
        flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
        return [x for x in flat if isinstance(x, int | float)]

    forced: list[float] = [abs(x) for x in numbers("const", "enum") if isinstance(x, int)]
    forced += numbers("minimum", "exclusiveMinimum")
    forced += [-x for x in numbers("maximum", "exclusiveMaximum")]
    if max(forced, default=0) >= _FLOAT_INTEGER_LIMIT:
        raise ValueError("it requires a number of 2**53 or more, which would be rounded")
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if max(numbers("minProperties"), default=0) > max(1, len(required)):
        raise ValueError("minProperties could be met by repeating a key; use required")
    return schema
