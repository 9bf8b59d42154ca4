"""Renders a conversation with a model's chat template, in the shape that this template takes."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from batchspec.core.errors import BatchspecError, RowError
from batchspec.text.chat.control_tokens import control_tokens
from batchspec.text.chat.messages import Message, standard_tool_calls, text_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# transformers passes no functions to a template, so the clock is replaced from inside it.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in fixed_clock.items() %}"
    "{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}{{ '' }}"
)
_DATE_LETTERS = "aAbBcdDeFHIjmMpRSTuUVwWxXyYzZ"
_PROBE = "batchspecprobe"  # Trial conversations show by this word what a template prints.
_USER = {"role": "user", "content": "a"}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "b",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_CALL_ID = "abcdefghi"  # Mistral's templates want nine letters.
_MOST_KINDS = 64  # At most this many kinds of message are tried, since any text can be a role.


class ChatRenderer:
    """Adapts messages to one chat template, and renders them.

    Templates do not declare which forms of content and tool calls they take. The renderer finds out
    by rendering small trial conversations, and looking for `_PROBE` in the text.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        now: datetime | None,
        sanitize: bool,
        version: int,  # See `PromptOptions.version`.
        for_tools: bool = False,  # A model may have another template for prompts with tools.
    ) -> None:
        try:
            self.template: str = tokenizer.get_chat_template(tools=[] if for_tools else None)
        except ValueError:
            raise BatchspecError(
                f"the model has the chat templates {sorted(tokenizer.chat_template)}, and none is "
                "its default; prompt.chat=false sends raw text"
            ) from None
        self._tokenizer, self._version = tokenizer, version
        # A model's templates share one set of control tokens, since the encoder tokenizes the text
        # of every renderer with the same one.
        named = tokenizer.chat_template
        templates = "\n".join(named.values()) if isinstance(named, dict) else self.template
        self.control_tokens = control_tokens(tokenizer, templates) if sanitize else None
        # A template that is only used with tools may fail without any.
        self._trial_options = {"tools": [_TRIAL_TOOL]} if for_tools else {}
        self._fixed: dict[str, Any] = {"chat_template": self.template}
        if now and "strftime_now" in self.template:
            codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_LETTERS]
            clock = {code: now.strftime(code) for code in codes}
            self._fixed = {"chat_template": _FIXED_CLOCK + self.template, "fixed_clock": clock}
        self._knows_developer = re.search("['\"]developer['\"]", self.template) is not None
        self._forms = lru_cache(_MOST_KINDS)(self._content_forms)
        self._tried: set[tuple[str, str]] = set()
        self._warned_of_tokens = False

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str | list[int]:
        """`options` go to `apply_chat_template`. The text may hold control tokens' placeholders."""
        messages = [self._adapted(message) for message in messages]
        if self.control_tokens and options.get("tools"):
            options = {**options, "tools": self.control_tokens.hide(options["tools"])}
        # A tokenizer may itself ask transformers to keep control tokens as text, which transformers
        # can only do if it tokenizes too.
        tokenize = not self.control_tokens and bool(
            getattr(self._tokenizer, "sanitize_control_tokens", False)
        )
        try:
            rendered = self._apply(messages, options, tokenize)
        # The template is the model's own program, and may raise anything.
        except Exception as error:
            raise RowError(f"bad_messages: the chat template failed: {error}") from None
        self._warn_of_omissions(messages, options)
        self._warn_of_control_tokens(rendered)
        return list(rendered) if tokenize else str(rendered)

    def _adapted(self, message: Message) -> Message:
        message, current = dict(message), self._version > 1
        if current and message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"  # Most open models know only the older name.
        takes_text, takes_parts = self._forms(message["role"]) if current else (True, False)
        if isinstance(content := message.get("content"), list) and not takes_parts:
            message["content"] = text_of(message)
        elif isinstance(content, str) and takes_parts and not takes_text:
            message["content"] = _parts(content)
        # An empty list is dropped, since some templates take the key alone for a call.
        if current and (calls := message.pop("tool_calls", None)):
            message["tool_calls"] = standard_tool_calls(calls, self._takes_parsed_arguments)
            if self._takes_calls_as_text:
                message = _with_calls_as_text(message)
        if self.control_tokens and message["role"] != "assistant":
            message = self.control_tokens.hide(message)
        return message

    def _apply(
        self, messages: list[Message], options: Mapping[str, Any], tokenize: bool = False
    ) -> Any:
        options = {**options, **self._fixed, "tokenize": tokenize, "return_dict": False}
        # A message with tool calls may lack content. Some templates test for that, and others
        # fail unless it is a string, so the empty string is the second attempt.
        if not all("content" in message for message in messages):
            with suppress(Exception):
                return self._tokenizer.apply_chat_template(messages, **options)
            messages = [{"content": ""} | message for message in messages]
        return self._tokenizer.apply_chat_template(messages, **options)

    def _trial(self, messages: list[Message], options: Mapping[str, Any]) -> str | None:
        """The rendered text, or None if the template fails on these messages."""
        try:
            return str(self._apply(messages, {**self._trial_options, **options}))
        except Exception:
            return None

    def _prints(self, role: str, content: object) -> bool:
        """Tells whether the template prints the probe word in this role's content, and no repr."""
        messages: list[Message] = [{"role": role, "content": content}]
        if role in ("system", "developer"):
            messages = [*messages, _USER]
        elif role == "tool":
            call = _caller("f", {} if self._takes_parsed_arguments else "{}")
            messages = [_USER, call, messages[0] | {"tool_call_id": _CALL_ID}]
        elif role != "user":
            messages = [_USER, *messages]
        text = self._trial(messages, {}) or ""
        return _PROBE in text and not re.search(f"{_PROBE}['\"]", text)

    def _content_forms(self, role: str) -> tuple[bool, bool]:
        """Whether the template takes this role's content as text, and whether as parts."""
        return self._prints(role, _PROBE), self._prints(role, _parts(_PROBE))

    @cached_property
    def _takes_parsed_arguments(self) -> bool:
        """False for a template that, like DeepSeek's, takes a call's arguments only as text."""

        def shown(arguments: object) -> str:
            return self._trial([_USER, _caller("f", arguments)], {}) or ""

        text, parsed = f'{{"{_PROBE}": 1}}', shown({_PROBE: 1})
        garbled = _PROBE not in parsed or f"'{_PROBE}'" in parsed
        return not (garbled and text in shown(text))

    @cached_property
    def _takes_calls_as_text(self) -> bool:
        """True for a template that, like SmolLM3's, asks for Hermes' calls but never prints any."""
        return "<tool_call>" in self.template and self.example_call is None

    @cached_property
    def example_call(self) -> tuple[str, str] | None:
        """A function's name and a conversation that calls it, if the template prints calls."""
        arguments = {"a": "b"} if self._takes_parsed_arguments else '{"a": "b"}'
        text = self._trial([_USER, _caller(_PROBE, arguments)], {}) or ""
        return (_PROBE, text) if _PROBE in text else None

    def _warn_of_control_tokens(self, rendered: str) -> None:
        if self._warned_of_tokens or self.control_tokens is None:
            return
        if token := self.control_tokens.first_hidden(rendered):
            self._warned_of_tokens = True
            log.warning(
                "a message spells the control token %s, which the model will read as plain text; "
                "prompt.sanitize_control_tokens=false makes it the token",
                token,
            )

    def _warn_of_omissions(self, messages: list[Message], options: Mapping[str, Any]) -> None:
        """Warns if the template leaves out a kind of message. Each kind is tried once."""
        for i, message in enumerate(messages):
            place = "text" if i == 0 else "text, after the first message,"
            for key, what in (("content", place), ("tool_calls", "tool calls")):
                kind = (what, message["role"])
                if not message.get(key) or kind in self._tried or len(self._tried) >= _MOST_KINDS:
                    continue
                self._tried.add(kind)
                probe = _caller(_PROBE, {})[key] if key == "tool_calls" else _PROBE
                if key == "content" and isinstance(message[key], list):
                    probe = _parts(_PROBE)
                trial = [*messages[:i], message | {key: probe}, *messages[i + 1 :]]
                if (text := self._trial(trial, options)) is not None and _PROBE not in text.lower():
                    log.warning("the chat template leaves out the %s of the role %.80r", *kind)


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _with_calls_as_text(message: Message) -> Message:
    try:
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [_hermes_text(f["name"], f.get("arguments", {})) for f in functions]
    except (AttributeError, KeyError, TypeError):
        raise RowError("bad_messages: tool_calls must be a list of calls with names") from None
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [text_of(message), *calls]))}


def _hermes_text(name: object, arguments: object) -> str:
    """Returns a tool call as a model of the Hermes format writes it."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)
    return f"<tool_call>\n{call}\n</tool_call>"


def _caller(name: str, arguments: object) -> Message:
    function = {"name": name, "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}
