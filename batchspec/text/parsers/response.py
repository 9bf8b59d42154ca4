"""Turns a completion into its reasoning, its content and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from batchspec.core.completion import Completion, assistant_message
from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import HARMONY_TAGS, Reply, Start
from batchspec.text.chat.control_tokens import token_pattern
from batchspec.text.chat.messages import Message
from batchspec.text.chat.tools import Tool
from batchspec.text.detokenize import Detokenizer
from batchspec.text.parsers.harmony import HarmonyParser, read_turn
from batchspec.text.parsers.reasoning import THINK_TAGS, ReasoningParser, model_tags
from batchspec.text.parsers.tool_calls import Call, ToolCallReader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This noncharacter breaks up a special token that the model spelled with ordinary tokens, so that
# no parser takes it for the token.
_BREAK = "\ufdd0"
_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Response:
    reasoning: str | None  # It is None if the model did not think.
    content: str | None  # It is None only for an error.
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        calls = [call.as_dict() for call in self.tool_calls]
        return assistant_message(self.content, self.reasoning, calls)


def reasoning_parser(
    tags: Sequence[str] | None, tokenizer: "PreTrainedTokenizerBase"
) -> ReasoningParser:
    opening, closing = tags or THINK_TAGS
    if (opening, closing) == HARMONY_TAGS:
        return HarmonyParser(tokenizer)
    return ReasoningParser((opening, closing), tokenizer)


class ResponseParser:
    """Reads one model's completions. Building it reads the vocabulary, and each use is cheap.

    `reply` describes a prompt before it is run. Its result goes to the engine in `Work.reply`, and
    then to `parse` with the completion.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        tags: tuple[str, str] | None = None,  # None means the model's own thinking tags.
        *,
        reasoning: bool = True,  # If this is false, thinking stays in the content.
    ) -> None:
        self._splits = reasoning
        self._reasoning = reasoning_parser(tags or model_tags(tokenizer.chat_template), tokenizer)
        self._text, self._calls = Detokenizer(tokenizer), ToolCallReader(tokenizer)
        self._spellings = {id_: spelling for spelling, id_ in self._text.special_ids.items()}
        self._special = token_pattern(self._text.special_ids)

    def reply(self, prompt: list[int], continued: str, sampling: Sampling, new_turn: bool) -> Reply:
        """Says whether a prompt's completion begins in thinking, and which tags would end that.

        `continued` and `new_turn` come from the encoder's `continued` and `opens_turn`.
        """
        if self._splits or sampling.max_thinking_tokens:
            return self._reasoning.reply(prompt, continued, sampling, new_turn)
        if structure_of(sampling):
            return Reply(new_turn)
        return Reply(new_turn, self._reasoning.start(prompt, continued))

    def refusal(self, example: tuple[str, str] | None) -> BatchspecError | None:
        """Returns an error if calls like the encoder's `example_call` cannot be parsed."""
        if example is None or self._calls.has_template or self._reasoning.tags == HARMONY_TAGS:
            return None
        name, text = example
        if any(call[0] == name for call in self._calls.extract(text, (), True).calls):
            return None
        return BatchspecError(
            "this model's tool calls cannot be parsed: its tokenizer has no response_template, and "
            "its chat template prints them in none of the Hermes, Qwen, Gemma 4 and Harmony formats"
        )

    def parse(
        self,
        completion: Completion,
        reply: Reply,
        sampling: Sampling,
        tools: Sequence[Tool] | None = (),
    ) -> Response:
        """`tools` come from `standard_tools`, and give arguments their types.

        If `tools` is None, calls are not looked for.
        """
        if self._reasoning.tags == HARMONY_TAGS and reply.start != Start.ANSWER:
            return self._parse_harmony(completion, reply, sampling, tools is not None)
        thinking, answer = self._reasoning.split(completion, reply, sampling)
        if completion.text is None or answer is None:
            return Response(None, None)
        start = len(completion.text) - len(answer)  # An answer is always the end of the text.
        calls: list[Call] = []
        if tools is not None:
            spelled = self._spelled(completion, reply, sampling, start)
            found = self._calls.extract(spelled, tools, completion.finish_reason == "stop")
            if found.calls or found.malformed:
                # A malformed call keeps its special tokens, which may be its only quotes.
                keeps = found.malformed or not sampling.skip_special_tokens
                rest = found.rest if keeps else self._special.sub("", found.rest)
                answer = (rest.strip() if found.calls else rest).replace(_BREAK, "")
                calls = found.calls
        if not self._splits:
            thinking, answer = None, completion.text[:start] + answer
        return Response(thinking, answer, _identified(calls, completion))

    def answer(self, completion: Completion, reply: Reply, sampling: Sampling) -> str | None:
        """The text after the thinking, even if this parser leaves thinking in the content."""
        return self._reasoning.split(completion, reply, sampling)[1]

    def completed(
        self, completion: Completion, reply: Reply, sampling: Sampling, tools: Sequence[Tool]
    ) -> Completion:
        """The completion with its reasoning, and its calls if it was offered tools, set apart."""
        if not (self._splits or tools):
            return completion
        parsed = self.parse(completion, reply, sampling, tools or None)
        calls = [call.as_dict() for call in parsed.tool_calls]
        return replace(
            completion, text=parsed.content, reasoning=parsed.reasoning, tool_calls=calls
        )

    def _parse_harmony(
        self, completion: Completion, reply: Reply, sampling: Sampling, reads_calls: bool
    ) -> Response:
        if completion.text is None:
            return Response(None, None)
        spelled = self._spelled(completion, reply, sampling, 0)
        finished = completion.finish_reason == "stop"
        thinking, content, calls = read_turn(spelled, reply.start, reads_calls, finished)
        if not self._splits:
            thinking, content = None, completion.text
        thinking = thinking and thinking.replace(_BREAK, "")
        return Response(thinking, content.replace(_BREAK, ""), _identified(calls, completion))

    def _spelled(self, completion: Completion, reply: Reply, sampling: Sampling, start: int) -> str:
        """The text from the character `start` on, with any skipped special tokens put back."""
        text, tokens = completion.text or "", completion.token_ids
        if not sampling.skip_special_tokens:
            return text[start:]
        if completion.finish_reason == "stop" and tokens and tokens[-1] in self._spellings:
            tokens = tokens[:-1]
        # `pieces` alternates between text and special tokens, and `at` is an index in `text`.
        pieces: list[str] = []
        at, taken = 0, start
        first = len(text[:start].rstrip())  # A token may lie in the blank lines before the answer.
        for special, group in groupby(tokens, self._spellings.__contains__):
            if not special:
                decoder = self._text.for_row(sampling, reply.new_turn and at == 0)
                at += len(decoder.decode([list(group)])[0])
            elif first <= at <= len(text):  # A stop string may have cut the text short.
                names = "".join(self._spellings[token] for token in group)
                if at <= start:
                    names = names.rpartition(self._reasoning.tags[1])[2]
                pieces += [self._broken(text[taken:at]), names]
                taken = max(taken, at)
        return "".join(pieces) + self._broken(text[taken:])

    def _broken(self, text: str) -> str:
        """Puts `_BREAK` inside each special token that ordinary text happens to spell."""
        return self._special.sub(lambda match: _BREAK.join(match[0]), text)


def _identified(calls: list[Call], completion: Completion) -> list[ToolCall]:
    """Gives each call an id that differs between turns, and that a rerun gives it again."""
    turn = [completion.row_index, completion.sample_index, completion.prompt_tokens]
    identified = []
    for index, call in enumerate(calls):
        name, arguments = json.loads(json.dumps(call, ensure_ascii=False).replace(_BREAK, ""))
        identified.append(ToolCall(digest([*turn, index, name])[:_ID_LENGTH], name, arguments))
    return identified
