"""Renders a conversation with a model's chat template, in the shape that this template takes."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from batchspec.core.errors import BatchspecError, RowError
from batchspec.text.control_tokens import control_tokens
from batchspec.text.messages import Message, standard_tool_calls, text_of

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
_MOST_KINDS = 64  # At most this many kinds of message are tried, since any text can be a role.


class ChatRenderer:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        now: datetime | None,
        sanitize: bool,
        version: int,  # See `PromptOptions.version`.
    ) -> None:
        try:
            self.template: str = tokenizer.get_chat_template()
        except ValueError:
            raise BatchspecError(
                f"the model has the chat templates {sorted(tokenizer.chat_template)}, and none is "
                "its default; prompt.chat=false sends raw text"
            ) from None
        self._tokenizer, self._version = tokenizer, version
        self.control_tokens = control_tokens(tokenizer, self.template) if sanitize else None
        self._clock: dict[str, Any] = {}
        if now and "strftime_now" in self.template:
            codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_LETTERS]
            clock = {code: now.strftime(code) for code in codes}
            self._clock = {"chat_template": _FIXED_CLOCK + self.template, "fixed_clock": clock}
        self._tried: set[tuple[str, str]] = set()
        self._warned_of_tokens = False

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str | list[int]:
        """`options` go to `apply_chat_template`. The text may hold placeholders."""
        messages = [self._adapted(message) for message in messages]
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
        if isinstance(message.get("content"), list) and not (current and self._takes_parts):
            message["content"] = text_of(message)
        if current and message["role"] == "developer" and "developer" not in self.template:
            message["role"] = "system"  # Most open models know only the older name.
        # An empty list is dropped, since some templates take the key alone for a call.
        if current and (calls := message.pop("tool_calls", None)):
            message["tool_calls"] = standard_tool_calls(calls, self._takes_parsed_arguments)
        if self.control_tokens and message["role"] != "assistant":
            message = self.control_tokens.hide(message)
        return message

    def _apply(
        self, messages: list[Message], options: Mapping[str, Any], tokenize: bool = False
    ) -> Any:
        options = {**options, **self._clock, "tokenize": tokenize, "return_dict": False}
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
            return str(self._apply(messages, options))
        except Exception:
            return None

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template prints the text of each part of a message's content."""
        parts = [{"type": "text", "text": f"{_PROBE}{i}"} for i in range(2)]
        text = self._trial([{"role": "user", "content": parts}], {}) or ""
        quoted = f"{_PROBE}0'" in text or f'{_PROBE}0"' in text  # The list was printed whole.
        return text.count(_PROBE) >= len(parts) and not quoted

    @cached_property
    def _takes_parsed_arguments(self) -> bool:
        """False for a template that, like DeepSeek's, takes a call's arguments only as text."""

        def shown(arguments: object) -> str:
            return (
                self._trial([{"role": "user", "content": "a"}, _caller("f", arguments)], {}) or ""
            )

        text, parsed = f'{{"{_PROBE}": 1}}', shown({_PROBE: 1})
        garbled = _PROBE not in parsed or f"'{_PROBE}'" in parsed
        return not (garbled and text in shown(text))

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
                    probe = [{"type": "text", "text": _PROBE}]
                trial = [*messages[:i], message | {key: probe}, *messages[i + 1 :]]
                if (text := self._trial(trial, options)) is not None and _PROBE not in text.lower():
                    log.warning("the chat template leaves out the %s of the role %.80r", *kind)


def _caller(name: str, arguments: object) -> Message:
    """An assistant's message with one tool call. Mistral's templates want an id of nine letters."""
    function = {"name": name, "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}
