"""The columns that hold a completion's parts, its conversation and its prompt."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from batchspec.core.completion import Completion
from batchspec.core.work import Start
from batchspec.output.derived.json_values import arrow_type, json_array
from batchspec.output.schema import InputRow
from batchspec.text.chat.messages import Message, text_of
from batchspec.text.parsers.response import Response, ResponseParser

_TEXT, _OBJECTS = pa.string(), pa.list_(pa.json_())
_FUNCTION = pa.struct({"name": _TEXT, "arguments": pa.json_()})
_TOOL_CALLS = pa.list_(pa.struct({"id": _TEXT, "type": _TEXT, "function": _FUNCTION}))


class ResponseColumns:
    def __init__(
        self,
        parser: Callable[[], ResponseParser],  # It is called only if a row needs it.
        *,
        reasoning: bool,
        tool_calls: bool,
        messages: bool,
        with_tools: bool,  # whether conversations may offer or call tools
        prompt: bool,
        json_column: tuple[str, str] | None,  # its name, and the JSON schema
    ) -> None:
        # A struct would give every message the key `tool_calls`, which some chat templates take
        # for a call even if it is null. So messages with tools are JSON, as TRL advises.
        keys = ["role", "content", *["reasoning_content"] * reasoning]
        message_type = _OBJECTS if with_tools else pa.list_(pa.struct(dict.fromkeys(keys, _TEXT)))
        columns = [
            ("reasoning", _TEXT, reasoning),
            ("tool_calls", _TOOL_CALLS, tool_calls),
            ("messages", message_type, messages),
            ("tools", _OBJECTS, messages and with_tools),
            ("prompt", _TEXT, prompt),
        ]
        self._types = {name: dtype for name, dtype, on in columns if on}
        self.fields = [pa.field(name, dtype) for name, dtype in self._types.items()]
        self._json = json_column and pa.field(
            json_column[0], arrow_type(json.loads(json_column[1]))
        )
        self.fields += [self._json] if self._json else []
        self._parser, self._reasoning = parser, reasoning

    def values(
        self, rows: Sequence[InputRow], completions: Sequence[Completion]
    ) -> Mapping[str, pa.Array]:
        responses = list(map(self._response, rows, completions))
        good = [response.content is not None for response in responses]
        cells: dict[str, Callable[[int], object]] = {
            "reasoning": lambda i: responses[i].reasoning,
            "tool_calls": lambda i: [call.as_dict() for call in responses[i].tool_calls],
            "messages": lambda i: _conversation(rows[i], responses[i], completions[i]),
            "tools": lambda i: list(rows[i].tools) or None,
            "prompt": lambda i: rows[i].prompt,
        }
        columns = {"completion": pa.array([response.content for response in responses], _TEXT)}
        for name, dtype in self._types.items():
            values = (cells[name](i) if ok else None for i, ok in enumerate(good))
            columns[name] = json_array(values, dtype)
        if self._json:
            parsed = map(_parsed, map(self._answer, rows, responses, completions), completions)
            columns[self._json.name] = json_array(parsed, self._json.type)
        return columns

    def _response(self, row: InputRow, completion: Completion) -> Response:
        if not (self._reasoning or row.reads_calls):
            return Response(None, completion.text)
        tools = row.tools if row.reads_calls else None
        return self._parser().parse(completion, row.reply, row.sampling, tools)

    def _answer(self, row: InputRow, response: Response, completion: Completion) -> str | None:
        """Under a thinking budget, thinking precedes the JSON without `output.reasoning` too."""
        if self._reasoning or row.reply.tags is None:
            return response.content
        return self._parser().answer(completion, row.reply, row.sampling)


def _conversation(
    row: InputRow, response: Response, completion: Completion
) -> list[Message] | None:
    if row.messages is None:
        return None
    if not row.continues:
        return [*row.messages, response.message]
    *earlier, last = row.messages
    if row.reply.start == Start.THINKING:  # The message's own text may hold the opening tag.
        response = Response(None, completion.text)
    return [*earlier, last | response.message | {"content": f"{text_of(last)}{response.content}"}]


def _parsed(answer: str | None, completion: Completion) -> object:
    # A number that the token limit has cut would still parse, so only a finished text counts.
    if completion.finish_reason == "stop":
        with suppress(ValueError, RecursionError):
            return json.loads(answer or "")
    return None
