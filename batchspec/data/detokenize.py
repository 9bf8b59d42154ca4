"""From output tokens to text, and the search for stop strings in it."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTER_BYTES = 4


class Detokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._size = len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        self._silent = frozenset(self.special_ids.values())

    def decode(self, outputs: list[list[int]]) -> list[str]:
        """Special tokens, and ids that only pad the model's vocabulary, give no text."""
        if self._backend is not None:  # one call for all, several times faster than the wrapper
            return list(self._backend.decode_batch(outputs, skip_special_tokens=True))
        return [
            str(
                self._tokenizer.decode(list(self._visible(ids)), clean_up_tokenization_spaces=False)
            )
            for ids in outputs
        ]

    def find_stops(
        self, outputs: Sequence[tuple[list[int], int]], stops: Sequence[str]
    ) -> list[int | None]:
        """For each (tokens, count already checked), the fewest tokens that hold a stop string.

        Every prefix is checked on its own, so the answer does not depend on how the tokens were
        grouped into steps. Only a prefix's tail is decoded unless it looks like a match.
        """
        tail = max(len(stop.encode()) for stop in stops) + _CHARACTER_BYTES  # a token has a byte
        prefixes = [
            (index, end)
            for index, (tokens, checked) in enumerate(outputs)
            for end in range(checked + 1, len(tokens) + 1)
        ]
        tails = [self._tail(outputs[index][0], end, tail) for index, end in prefixes]
        found: list[int | None] = [None] * len(outputs)
        for (index, end), text in zip(prefixes, self.decode(tails), strict=True):
            if found[index] is None and any(stop in text for stop in stops):
                (whole,) = self.decode([outputs[index][0][:end]])
                if any(stop in whole for stop in stops):
                    found[index] = end
        return found

    def _tail(self, tokens: list[int], end: int, length: int) -> list[int]:
        tail = tokens[max(0, end - length) : end]
        if self._silent.isdisjoint(tail) and max(tail) < self._size:
            return tail
        return list(islice(self._visible(reversed(tokens[:end])), length))[::-1]

    def _visible(self, tokens: Iterable[int]) -> Iterable[int]:
        return (token for token in tokens if token < self._size and token not in self._silent)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
