"""Finds the tool calls in a model's answer. Text that is not a well-formed call is left in it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from batchspec.text.chat.tools import Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Call = tuple[str, dict[str, Any]]  # a function's name and its arguments

_OPENING = re.compile(r"<tool_call>|<\|tool_call>")
_CLOSINGS = {"<tool_call>": "</tool_call>", "<|tool_call>": "<tool_call|>"}
_MOST_CLOSINGS = 8  # A call's arguments may spell its closing tag, so this many are tried.
# transformers raises TypeError if it casts an argument by a tool's schema that is itself broken.
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# A value lies on lines of its own. It keeps all other whitespace, such as the indent of code.
_XML_ARGUMENT = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_GEMMA_CALL = re.compile(r"call:([^\s{]+)(\{.*\})", re.DOTALL)
# A string between Gemma's quotes, or a key, which has none.
_GEMMA_TEXT = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<"][^{}\[\],:<]*):', re.DOTALL
)
# These are fields of transformers' response templates.
_VERBATIM = {"strip": False}
_OTHER_TEXT = {"content": "text", "content_args": _VERBATIM, "repeats": True}
_XML_FIELD = {
    "open_pattern": r"<function=(?P<name>[^>\n]+)>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": _XML_ARGUMENT,
        "value_parser": {"name": "text", "args": _VERBATIM},
    },
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}


@dataclass(frozen=True, slots=True)
class Extracted:
    calls: list[Call]
    rest: str  # the text outside those calls
    malformed: bool  # whether the rest holds a call that could not be read


class ToolCallReader:
    """Reads calls by a tokenizer's response template, or as Hermes, Qwen or Gemma write them."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        template = getattr(tokenizer, "response_template", None) or {}
        self._field = template.get("fields", {}).get("tool_calls")
        self.has_template = self._field is not None

    def extract(self, text: str, tools: Sequence[Tool], finished: bool) -> Extracted:
        """`text` spells its special tokens. Unless `finished`, a limit has cut it off."""
        own = self._by_tags(text, tools, finished)
        # transformers skips what it cannot read within an XML call, and would lose that text.
        if not self.has_template or (own.malformed and "<function=" in text):
            return own
        found = self._by_template(text, tools, finished)
        return own if found.malformed and own.calls else found

    def _by_tags(self, text: str, tools: Sequence[Tool], finished: bool) -> Extracted:
        calls, rest, position, malformed = [], [], 0, False
        for opening in _OPENING.finditer(text):
            if opening.start() < position:
                continue
            for body, end in _bodies(text, opening, finished):
                if found := self._read(body.strip(), tools):
                    calls += found
                    rest.append(text[position : opening.start()])
                    position = end
                    break
            else:
                malformed = True
        return Extracted(calls, "".join(rest) + text[position:], malformed)

    def _read(self, body: str, tools: Sequence[Tool]) -> list[Call]:
        """The calls between a pair of tags, or none if anything there is malformed."""
        with suppress(*_UNREADABLE):
            if xml := _XML_CALL.fullmatch(body):
                if re.sub(_XML_ARGUMENT, "", xml[2], flags=re.DOTALL).strip():
                    return []
                # XML does not tell 7 from "7", so transformers casts by the tool's schema.
                found = self._parse(body, _XML_FIELD, tools)["tool_calls"]
            elif gemma := _GEMMA_CALL.fullmatch(body):
                found = {"name": gemma[1], "arguments": _GEMMA_TEXT.sub(_quoted, gemma[2])}
            else:
                found = json.loads(body, strict=False)  # Models write newlines into strings.
            return standard_calls(found)
        return []

    def _by_template(self, text: str, tools: Sequence[Tool], finished: bool) -> Extracted:
        """transformers tells no call's place, so one bad call leaves them all in the text."""
        try:
            parsed = self._parse(text, self._field, tools)
            calls = standard_calls(parsed.get("tool_calls", []))
        except _UNREADABLE:
            return Extracted([], text, True)
        rest = "".join(parsed.get("content", ()))
        if not finished and calls:  # transformers would take half of a call for the whole.
            return Extracted([], text, True)
        return Extracted(calls, rest, False)

    def _parse(self, text: str, field: object, tools: Sequence[Tool]) -> Any:
        """A template's own text fields may drop or overwrite text, so only its calls are used."""
        template = {"start_anchor": "\0", "fields": {"tool_calls": field, "content": _OTHER_TEXT}}
        return self._tokenizer.parse_response(text, template, prefix="", tools=[*tools])


def standard_calls(found: Any) -> list[Call]:
    """Reads parsed JSON as one call or a list of them, and raises ValueError if it is neither."""
    if isinstance(found, list):
        return [call for item in found for call in standard_calls(item)]
    function = found.get("function", found) if isinstance(found, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("a call needs a name")
    others = function.keys() - {"name", "id", "type"}
    if len(others) > 1 or others - {"arguments", "parameters"}:
        raise ValueError("a call has keys that would be lost")
    arguments = function[others.pop()] if others else {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not name or not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    # NaN and half of a surrogate pair get through Python's parser, and could not be stored.
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    return [(name, arguments)]


def _bodies(text: str, opening: re.Match[str], finished: bool) -> Iterator[tuple[str, int]]:
    """Yields each text that may be this tag's call, with the end of its closing tag."""
    closing, end = _CLOSINGS[opening[0]], opening.end()
    for _ in range(_MOST_CLOSINGS):
        if (at := text.find(closing, end)) < 0:
            if finished:  # The closing tag may have been a stop string.
                yield text[opening.end() :], len(text)
            return
        end = at + len(closing)
        yield text[opening.end() : at], end


def _quoted(match: re.Match[str]) -> str:
    return json.dumps(match[1]) if match[2] is None else json.dumps(match[2].rstrip()) + ":"
