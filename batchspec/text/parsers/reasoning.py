"""Separates a completion's thinking from its answer."""

import re
from typing import TYPE_CHECKING

from batchspec.core.completion import Completion
from batchspec.core.sampling import Sampling, structure_of
from batchspec.core.work import HARMONY_TAGS, Reply, Start
from batchspec.text.detokenize import Detokenizer, StopStrings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

THINK_TAGS = ("<think>", "</think>")
_GEMMA_TAGS = ("<|channel>", "<channel|>")
# These tags are special tokens, so thinking that is not split off runs into the answer unmarked.
MODEL_TAGS = (HARMONY_TAGS, _GEMMA_TAGS)
_BLANK_TOKENS = 8  # At most this many blank tokens lie between a tag and the prompt's end.
_BEFORE_ANSWER = re.compile(r"\s*\n|[ \t]*")  # The answer's first line keeps its indent.
_BEFORE_STRUCTURE = re.compile(r"\n{0,2}")  # The grammar allows only this gap.


def model_tags(chat_template: object) -> tuple[str, str] | None:
    """The pair of `MODEL_TAGS` that a chat template, or a collection of them, writes."""
    return next((tags for tags in MODEL_TAGS if tags[0] in str(chat_template)), None)


class ReasoningParser:
    """Handles thinking that lies between two tags at the start of a completion."""

    def __init__(self, tags: tuple[str, str], tokenizer: "PreTrainedTokenizerBase") -> None:
        self._open, self._close = self.tags = tags
        self._tokenizer, self._text, self._size = tokenizer, Detokenizer(tokenizer), len(tokenizer)
        self._label = "thought" if tags == _GEMMA_TAGS else ""  # It follows the opening tag.
        self._tail = max(len(tag.encode()) for tag in tags) + len(self._label) + _BLANK_TOKENS

    def start(self, prompt: list[int], continued: str = "") -> Start:
        """The section in which this prompt's completion begins.

        Only the prompt's end and a continued message count, since a question may mention the tags.
        """
        known = [token for token in prompt[-self._tail :] if 0 <= token < self._size]
        end = str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False)).rstrip()
        if end.endswith(self._close) or self._close in continued:
            return Start.ANSWER
        if end.endswith(self._open + self._label) or continued.lstrip().startswith(self._open):
            return Start.THINKING
        return Start.EITHER

    def reply(self, prompt: list[int], continued: str, sampling: Sampling, new_turn: bool) -> Reply:
        """Describes a completion whose stop strings and grammar apply only after any thinking."""
        start = self.start(prompt, continued)
        # With structured output, the model may start to think only if the opening tag is a single
        # token. Thinking could not otherwise be told from an answer that spells the tag.
        if start == Start.EITHER and structure_of(sampling):
            start = start if self._open in self._text.added_ids else Start.ANSWER
        # A stop string that holds the closing tag can only be meant for the thinking.
        waits = start != Start.ANSWER and not any(self._close in s for s in sampling.stop or ())
        return Reply(new_turn, start, (self._open, self._close) if waits else None)

    def split(
        self, completion: Completion, reply: Reply, sampling: Sampling
    ) -> tuple[str | None, str | None]:
        """Returns the thinking, or None if there was none, and the answer."""
        text, tokens, start = completion.text, completion.token_ids, reply.start
        if text is None or start == Start.ANSWER:
            return None, text
        decoder = self._text.for_row(sampling, reply.new_turn)
        structured = structure_of(sampling) is not None
        if structured and start == Start.EITHER and tokens[:1] != [decoder.added_ids[self._open]]:
            return None, text
        opening = _find(self._open, text, tokens, decoder)
        closing = _find(self._close, text, tokens, decoder, by_id=structured)
        if opening and closing and closing < opening:
            opening = None
        if opening and not text[: opening[0]].strip():
            first = opening[1] + len(self._label) * text.startswith(self._label, opening[1])
        elif start == Start.THINKING or (closing and not opening):
            first = 0
        else:
            return None, text
        if closing is None:
            return text[first:].strip(), ""
        gap = _BEFORE_STRUCTURE if structured else _BEFORE_ANSWER
        return text[first : closing[0]].strip(), gap.sub("", text[closing[1] :], count=1)

    def join(self, thinking: str, answer: str, start: Start, capped: bool) -> str:
        """Undoes `split`, guessing at the whitespace that it dropped."""
        opening = "" if start == Start.THINKING else f"{self._open}{self._label}\n"
        return (
            opening + thinking + ("" if capped and not answer else f"\n{self._close}\n\n{answer}")
        )


class AnswerFinder:
    """Watches one growing output for the start of its answer, where stop strings begin to count."""

    def __init__(
        self, tags: tuple[str, str], start: Start, text: Detokenizer, closing: StopStrings
    ) -> None:
        """`closing` searches for the closing tag, in case it is not a special token."""
        self._open, self._close = tags
        self._text, self._closing = text, closing
        self._thinking = start == Start.THINKING
        self._searched = 0  # This many tokens are known not to complete the closing tag.
        self._closed = False
        # The answer's first character that is not blank has this index in the text, once known.
        self.character: int | None = None

    def advance(self, tokens: list[int]) -> int | None:
        """Returns None until the answer has begun, and then a number of tokens that precede it."""
        if self.character is None and not self._thinking:
            self._read_opening(tokens)
        if self.character is None and self._thinking and self._is_closed(tokens):
            text = self._text.decode([tokens])[0].rstrip("\N{REPLACEMENT CHARACTER}")
            if (span := _find(self._close, text, tokens, self._text)) and text[span[1] :].strip():
                self.character = len(text) - len(text[span[1] :].lstrip())
        return None if self.character is None else self._searched

    def is_thinking(self, tokens: list[int]) -> bool | None:
        """Whether the block is open after these tokens, or None while they may yet open it."""
        self.advance(tokens)
        if self._thinking:
            return not self._is_closed(tokens)
        return None if self.character is None else False

    def _read_opening(self, tokens: list[int]) -> None:
        (text,) = self._text.decode([tokens])
        opening = _find(self._open, text, tokens, self._text)
        if opening and not text[: opening[0]].strip():
            self._thinking = True
        elif not self._open.startswith(text.lstrip().rstrip("\N{REPLACEMENT CHARACTER}")):
            self.character = 0

    def _is_closed(self, tokens: list[int]) -> bool:
        if not self._closed:
            if (token := self._text.special_ids.get(self._close)) is not None:
                self._closed = token in tokens[self._searched :]
            else:
                self._closed = self._closing.find(tokens, self._searched) is not None
            self._searched = self._searched if self._closed else len(tokens)
        return self._closed


def _find(
    tag: str, text: str, tokens: list[int], decoder: Detokenizer, by_id: bool = False
) -> tuple[int, int] | None:
    """The span of the tag's first occurrence in the text. A skipped special token's span is empty.

    With `by_id`, a tag that is any added token is found only as that token, as a grammar finds it.
    """
    if (token := (decoder.added_ids if by_id else decoder.special_ids).get(tag)) is None:
        at = text.find(tag)
        return None if at < 0 else (at, at + len(tag))
    if token not in tokens:
        return None
    index = tokens.index(token)
    before, through = decoder.decode([tokens[:index], tokens[: index + 1]])
    return len(before), len(through)
