"""Notes what the engine and the output's columns need of a prompt, while it is still at hand."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from batchspec.config.job import JobConfig
from batchspec.core.errors import BatchspecError, RowError, bad_settings
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import Reply
from batchspec.output.schema import InputRow
from batchspec.text.chat.messages import Message, standard_tool_calls, text_of
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.response import ResponseParser
from batchspec.text.row_requests import RowRequest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class RowNotes:
    def __init__(
        self, config: JobConfig, tokenizer: "PreTrainedTokenizerBase", encoder: PromptEncoder
    ) -> None:
        self._config, self._output = config, config.output
        self._tokenizer, self._encoder, self._size = tokenizer, encoder, len(tokenizer)
        if self._output.messages and not encoder.chat:
            raise BatchspecError("output.messages needs a chat template, and none is in use")
        if config.prompt.tools_column is not None:
            encoder.check_takes_tools()
        if self._output.tool_calls and self._unreadable_calls:
            raise self._unreadable_calls

    def noted(self, row: InputRow, request: RowRequest, prompt: list[int]) -> InputRow | RowError:
        """Completes the record of a row whose prompt is valid."""
        output, sampling = self._output, request.sampling or self._config.sampling
        tools = self._encoder.tools_of(request.prompt)
        reads_calls = output.tool_calls or (bool(tools) and self._config.input.format == "openai")
        if reads_calls and self._unreadable_calls:
            return bad_settings(self._unreadable_calls)
        reply = self._reply(request, prompt, sampling, reads_calls)
        row = replace(row, reply=reply, sampling=sampling, tools=tools, reads_calls=reads_calls)
        if output.prompt:
            known = [token for token in prompt if 0 <= token < self._size]
            text = str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))
            row = replace(row, prompt=text, size=row.size + len(text))
        if output.messages and (conversation := self._encoder.conversation(request.prompt)):
            messages, continues = conversation
            if not self._config.has_tools and any(m.get("tool_calls") for m in messages):
                return RowError(
                    "bad_messages: output.messages needs output.tool_calls=true to hold calls"
                )
            size = row.size + 4 * len(prompt)  # A token has about four characters.
            row = replace(row, messages=[*map(_stored, messages)], continues=continues, size=size)
        return row

    def _reply(
        self, request: RowRequest, prompt: list[int], sampling: Sampling, reads_calls: bool
    ) -> Reply:
        current = self._config.prompt.version > 1
        new_turn = current and self._encoder.opens_turn(request.prompt)
        if not (self._output.reasoning or reads_calls or sampling.max_thinking_tokens):
            return Reply(new_turn)
        continued = self._encoder.continued(request.prompt)
        if current:
            return self._responses.reply(prompt, continued, sampling, new_turn)
        # In version 1, stop strings and structures applied from the first token.
        if structure_of(sampling):
            return Reply()
        return Reply(start=self._responses.reply(prompt, continued, sampling, False).start)

    @cached_property
    def _responses(self) -> ResponseParser:
        output = self._output
        return ResponseParser(self._tokenizer, output.reasoning_tags, reasoning=output.reasoning)

    @cached_property
    def _unreadable_calls(self) -> BatchspecError | None:
        return self._responses.refusal(self._encoder.example_call)


def _stored(message: Message) -> Message:
    """The message as TRL reads it: its content is text, and its calls' arguments are objects."""
    message = message | {"content": text_of(message)}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = standard_tool_calls(calls, parse_arguments=True)
    return message
