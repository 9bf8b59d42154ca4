"""Separates a completion's thinking from its answer."""

import re
from enum import IntEnum
from typing import TYPE_CHECKING

from batchspec.core.completion import Completion
from batchspec.text.detokenize import Detokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BLANK_TOKENS = 8  # At most this many blank tokens lie between a tag and the prompt's end.
_BEFORE_ANSWER = re.compile(r"\s*\n|[ \t]*")  # The answer's first line keeps its indent.


class Start(IntEnum):
    """The section, thinking or answer, in which a completion begins."""

    EITHER = 0
    THINKING = 1
    ANSWER = 2


class ReasoningParser:
    def __init__(self, tags: tuple[str, str], tokenizer: "PreTrainedTokenizerBase") -> None:
        self._open, self._close = tags
        self._tokenizer, self._text, self._size = tokenizer, Detokenizer(tokenizer), len(tokenizer)
        self._tail = max(len(tag.encode()) for tag in tags) + _BLANK_TOKENS

    def start(self, prompt: list[int], continued: str = "") -> Start:
        """The section in which this prompt's completion begins.

        Only the prompt's end and a continued message count, since a question may mention the tags.
        """
        known = [token for token in prompt[-self._tail :] if 0 <= token < self._size]
        end = str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False)).rstrip()
        if end.endswith(self._close) or self._close in continued:
            return Start.ANSWER
        if end.endswith(self._open) or continued.lstrip().startswith(self._open):
            return Start.THINKING
        return Start.EITHER

    def split(self, completion: Completion, start: Start) -> tuple[str | None, str | None]:
        """Returns the thinking, or None if there was none, and the answer."""
        text = completion.text
        if text is None or start == Start.ANSWER:
            return None, text
        opening, closing = self._find(self._open, completion), self._find(self._close, completion)
        if opening and closing and closing < opening:
            opening = None
        if opening and not text[: opening[0]].strip():
            first = opening[1]
        elif start == Start.THINKING or (closing and not opening):
            first = 0
        else:
            return None, text
        if closing is None:
            return text[first:].strip(), ""
        return text[first : closing[0]].strip(), _BEFORE_ANSWER.sub("", text[closing[1] :], count=1)

    def join(self, thinking: str, answer: str, start: Start, capped: bool) -> str:
        """Undoes `split`, guessing at the whitespace that it dropped."""
        opening = "" if start == Start.THINKING else f"{self._open}\n"
        return (
            opening + thinking + ("" if capped and not answer else f"\n{self._close}\n\n{answer}")
        )

    def _find(self, tag: str, completion: Completion) -> tuple[int, int] | None:
        """The span of the tag's first occurrence in the text. A special token's span is empty."""
        if (token := self._text.special_ids.get(tag)) is None:
            at = (completion.text or "").find(tag)
            return None if at < 0 else (at, at + len(tag))
        if token not in completion.token_ids:
            return None
        (before,) = self._text.decode([completion.token_ids[: completion.token_ids.index(token)]])
        return len(before), len(before)
