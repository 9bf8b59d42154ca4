"""Brings the usual shapes of a conversation to the one that chat templates read."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchspec.core.errors import RowError

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_SPEAKER_KEY = re.compile(r"""(["'])(role|from)\1\s*:""")
_CONTENT_KEY = re.compile(r"""(["'])(content|value)\1\s*:""")


def spells_messages(text: str) -> bool:
    """Tells whether the text looks like a list of messages in JSON's or Python's notation."""
    return bool(
        _LIST_OF_OBJECTS.match(text) and _SPEAKER_KEY.search(text) and _CONTENT_KEY.search(text)
    )


def parse_prompt(text: str) -> object:
    """Reads JSON, or the Python literal that pandas writes into a CSV file for a list."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
        return RowError(f"bad_prompt: the text is not JSON ({error}); see prompt.parse_json")


def transposed(columns: Mapping[str, Any]) -> list[Message] | None:
    """Reads messages that are stored as one list for each key, as by `datasets`' Sequence."""
    lists = [plain(values) for values in columns.values()]
    if not columns.keys() & {"role", "from"} or not all(isinstance(x, list) for x in lists):
        return None
    if len(set(map(len, lists))) > 1:
        raise RowError("bad_messages: the lists of roles and contents differ in length")
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def standard_messages(messages: Sequence[object]) -> list[Message]:
    """Returns copies of the messages. Each has a role, and text, text parts or tool calls."""
    return [_message(plain(message), index) for index, message in enumerate(messages)]


def text_of(message: Message) -> str:
    """A standard message's text. Its parts are joined by newlines, as vLLM joins them."""
    content = message.get("content", "")
    return "\n".join(p["text"] for p in content) if isinstance(content, list) else str(content)


def standard_tool_calls(calls: object, parse_arguments: bool) -> object:
    """Drops the calls' null keys. Their arguments become objects, or else JSON text."""
    if isinstance(calls, str):
        with suppress(ValueError, RecursionError):
            calls = json.loads(calls)
    if not isinstance(calls, list):
        return calls
    return [_tool_call(call, parse_arguments) for call in calls]


def _tool_call(call: object, parse_arguments: bool) -> object:
    if not isinstance(call, dict):
        return call
    call = _without_nulls(call)
    if "function" in call:
        call["function"] = _tool_call(call["function"], parse_arguments)
    if parse_arguments and isinstance(text := call.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # A model may once have written broken JSON.
            call["arguments"] = json.loads(text.strip() or "{}")
    elif not parse_arguments and isinstance(call.get("arguments"), dict):
        call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False, default=str)
    return call


def _message(message: object, index: int) -> Message:
    message = _without_nulls(message) if isinstance(message, dict) else {}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        if speaker.lower() not in _SHAREGPT_ROLES:
            raise RowError(
                f"bad_messages: message {index} is from {speaker!r:.80}, which is none of "
                f"{', '.join(_SHAREGPT_ROLES)}"
            )
        message["role"] = _SHAREGPT_ROLES[speaker.lower()]
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(message.get("role"), str):
        raise RowError(f"bad_messages: message {index} has no role")
    if isinstance(content := message.get("content"), list):
        message["content"] = [_text_part(part, index) for part in content]
    elif not isinstance(content, str) and not message.get("tool_calls"):
        raise RowError(f"bad_messages: the content of message {index} is not text")
    return message


def _text_part(part: Any, index: int) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise RowError(
            f"bad_messages: message {index} has a part of type {kind!r:.80} without text, "
            "and only text is supported"
        )
    return {"type": "text", "text": part["text"]}


def _without_nulls(mapping: Message) -> Message:
    return {key: value for key, value in mapping.items() if value is not None}


def plain(value: Any) -> Any:
    """Copies a value into dicts and lists. pandas gives lists as NumPy arrays, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
