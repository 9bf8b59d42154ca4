"""Shortens prompts that are too long, for `prompt.truncate`."""

from collections.abc import Callable
from dataclasses import dataclass

SIDES = ("left", "middle", "right")
_SEAM_TOKENS = 256  # This many spare tokens lie between a cut in the text and the kept tokens.
_SAMPLES, _SAMPLE_CHARACTERS = 16, 4096


@dataclass(frozen=True)
class Truncation:
    side: str  # the side from which tokens are removed
    tokens: int  # the number of tokens that remain
    bos: int | None  # This first token is kept even when cutting from the left.

    def __call__(self, prompt: list[int]) -> list[int]:
        if len(prompt) <= self.tokens:
            return prompt
        heads = {
            "left": int(prompt[0] == self.bos),
            "middle": self.tokens // 2,
            "right": self.tokens,
        }
        head = heads[self.side]
        return prompt[:head] + prompt[len(prompt) - (self.tokens - head) :]

    def without_middle(self, text: str, count: Callable[[str], int]) -> tuple[str, int]:
        """Removes a middle part that no side would keep, so that it need not be tokenized.

        `count` gives a text's number of tokens. The second result is the number of tokens in the
        removed part, as estimated from evenly spread samples.
        """
        needed = self.tokens + _SEAM_TOKENS
        size = 2 * needed
        while len(text) - 2 * size > _SAMPLES * _SAMPLE_CHARACTERS:
            head, tail = text[:size], text[-size:]
            if min(count(head), count(tail)) >= needed:
                removed = len(text) - 2 * size
                starts = (size + i * (removed // _SAMPLES) for i in range(_SAMPLES))
                sampled = sum(count(text[at : at + _SAMPLE_CHARACTERS]) for at in starts)
                return head + tail, removed * sampled // (_SAMPLES * _SAMPLE_CHARACTERS)
            size *= 2
        return text, 0
