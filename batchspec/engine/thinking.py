"""Finds where a completion has thought for too long."""

from batchspec.text.detokenize import Detokenizer
from batchspec.text.parsers.reasoning import AnswerFinder

_SLACK = 8  # The budget stretches by at most this many tokens to finish a character.


class ThinkingBudget:
    """Watches one growing output. Its verdict does not depend on how many tokens a step adds."""

    def __init__(
        self, tokens: int, closing: list[int], finder: AnswerFinder, text: Detokenizer
    ) -> None:
        self.closing = closing  # the tokens of the tag that closes the block
        self._finder, self._text, self._latest = finder, text, tokens + _SLACK
        self._limit: int | None = tokens  # It is None once the verdict has been given.

    def overrun(self, output: list[int]) -> int | None:
        """Returns, at most once, the number of tokens after which the block must be closed."""
        while (limit := self._limit) is not None and len(output) > limit:
            thinking = self._finder.is_thinking(output[:limit])
            inside_character = thinking and self._text.ends_inside_character(output[:limit])
            # It also stretches while the output may still become the opening tag.
            if thinking is None or (inside_character and limit < self._latest):
                self._limit = limit + 1
                continue
            self._limit = None
            if thinking and self._finder.is_thinking(output[: limit + 1]):
                return limit
        return None
