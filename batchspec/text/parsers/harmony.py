"""gpt-oss's Harmony format, in which a turn is a series of messages, each in a channel.

A message is `<|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>`, and the prompt has already
written the first one's `<|start|>assistant`. The header of a tool call also holds `to=RECIPIENT`.
"""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import Sampling
from batchspec.core.work import HARMONY_TAGS, Reply, Start
from batchspec.text.detokenize import Detokenizer, StopStrings
from batchspec.text.parsers.reasoning import AnswerFinder, ReasoningParser
from batchspec.text.parsers.tool_calls import Call, standard_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
FINAL_HEADER = f"{_CHANNEL}final{_MESSAGE}"
_ENDING = re.compile(r"<\|(?:end|call|return)\|>")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyParser(ReasoningParser):
    """Reads Harmony prompts. A completion is split by `read_turn`, and not by `split`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        super().__init__(HARMONY_TAGS, tokenizer)
        if missing := {_START, _CHANNEL, _MESSAGE, _END} - self._text.added_ids.keys():
            raise BatchspecError(f"the Harmony format needs the token {min(missing)}")

    def start(self, prompt: list[int], continued: str = "") -> Start:
        """`Start.EITHER` means that the prompt ends within a header."""
        ids = self._text.added_ids
        if ids[_START] not in prompt:
            return Start.ANSWER
        last = prompt[len(prompt) - prompt[::-1].index(ids[_START]) :]
        if ids[_MESSAGE] not in last or ids[_END] in last:
            return Start.EITHER
        channel = _channel(last[: last.index(ids[_MESSAGE])], self._text)
        return Start.THINKING if channel == "analysis" else Start.ANSWER

    def reply(self, prompt: list[int], continued: str, sampling: Sampling, new_turn: bool) -> Reply:
        start = self.start(prompt)
        return Reply(new_turn, start, None if start == Start.ANSWER else HARMONY_TAGS)

    def join(self, thinking: str, answer: str, start: Start, capped: bool) -> str:
        opening = "" if start == Start.THINKING else self._open
        return opening + thinking + ("" if capped and not answer else self._close + answer)


class FinalChannelFinder(AnswerFinder):
    """Watches one growing output for the start of its final channel."""

    def __init__(
        self, tags: tuple[str, str], start: Start, text: Detokenizer, closing: StopStrings
    ) -> None:
        super().__init__(tags, start, text, closing)
        self._header = None if start == Start.THINKING else 0  # the open header's first token

    def advance(self, tokens: list[int]) -> int | None:
        ids = self._text.added_ids
        while self.character is None and self._searched < len(tokens):
            token = tokens[self._searched]
            self._searched += 1
            if token == ids[_END]:
                self._header, self._thinking = self._searched, False
            elif token == ids[_MESSAGE] and self._header is not None:
                channel = _channel(tokens[self._header : self._searched], self._text)
                self._header, self._thinking = None, channel == "analysis"
                if channel == "final":
                    self.character = len(self._text.decode([tokens[: self._searched]])[0])
        return None if self.character is None else self._searched

    def is_thinking(self, tokens: list[int]) -> bool | None:
        self.advance(tokens)
        return None if self._header is not None else self._thinking


def read_turn(
    text: str, start: Start, reads_calls: bool, finished: bool
) -> tuple[str | None, str, list[Call]]:
    """Returns the reasoning, the content and the calls of a turn whose special tokens are spelled.

    A message that cannot be read goes into the content as it is.
    """
    messages = _ENDING.split(HARMONY_TAGS[0] * (start == Start.THINKING) + text)
    parts: list[tuple[str, str]] = []  # each one's channel and text
    calls: list[Call] = []
    for index, message in enumerate(messages, 1):
        header, has_body, body = message.partition(_MESSAGE)
        if not has_body:
            is_header = message.startswith((_START, _CHANNEL, " to="))
            if message.strip() and not (is_header and not finished and index == len(messages)):
                parts.append(("final", message))
        elif recipient := _RECIPIENT.search(header):
            with suppress(ValueError, RecursionError):
                if reads_calls:
                    calls += standard_calls({"name": recipient[1], "arguments": body})
                    continue
            parts.append(("final", message))
        else:
            channel = _CHANNEL_NAME.search(header)
            parts.append((channel[1] if channel else "final", body))
    # Commentary announces a call. It joins the reasoning, since the chat template refuses a call
    # that has both reasoning and content. Alone, it is all the answer that there is.
    has_answer = calls or not finished or any(channel == "final" for channel, _ in parts)
    hidden = ("analysis", "commentary") if has_answer else ("analysis",)
    thoughts = [body.strip() for channel, body in parts if channel in hidden]
    content = "\n\n".join(body for channel, body in parts if channel not in hidden)
    return "\n\n".join(thoughts) if thoughts else None, content, calls


def _channel(header: list[int], text: Detokenizer) -> str | None:
    """The channel that a header names, or None if the message is a tool call."""
    marker = text.added_ids[_CHANNEL]
    named = header[header.index(marker) + 1 :] if marker in header else []
    whole, name = text.decode([header, named])
    if "to=" in whole:
        return None
    return next((c for c in ("analysis", "commentary") if name.lstrip().startswith(c)), "final")
