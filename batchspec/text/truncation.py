"""Opt-in shortening of prompts that are too long."""

from dataclasses import dataclass

SIDES = ("left", "middle", "right")


@dataclass(frozen=True)
class Truncation:
    side: str  # where tokens are removed
    tokens: int  # how many remain
    bos: int | None  # kept even when cutting from the left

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
