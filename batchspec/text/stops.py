"""The search for stop strings in output that is still growing."""

from collections.abc import Sequence

from batchspec.text.detokenize import Detokenizer


class StopStrings:
    def __init__(self, stops: Sequence[str], text: Detokenizer) -> None:
        self._stops, self._text = stops, text
        self._size = max((len(stop.encode()) for stop in stops), default=0)
        self._endings = {stop[-1] for stop in stops} | {"\N{REPLACEMENT CHARACTER}"}
        self._suspect: dict[int, bool] = {}  # whether a token could complete a stop string

    def __bool__(self) -> bool:
        return bool(self._stops)

    def find(self, tokens: list[int], checked: int, least: int = 0) -> int | None:
        """The fewest tokens that hold a stop string, given that the first `checked` do not.

        One that ends within the first `least` tokens does not count.
        Every prefix is judged on its own, so the answer does not depend on how the tokens were
        grouped into steps. The three tests go from the cheapest to the exact one.
        """
        for end in range(max(checked, least) + 1, len(tokens) + 1):
            if (
                self._could_complete(tokens[end - 1])
                and self._holds_stop(self._text.tail(tokens[:end], self._size))
                and self._holds_stop(tokens[:end], tokens[:least])
            ):
                return end
        return None

    def cut(self, text: str, exempt: list[int]) -> str:
        """`exempt` is the text's first tokens, in which no stop string ends it."""
        return text[: min(self._starts(text, exempt), default=len(text))]

    def _starts(self, text: str, exempt: list[int] | None) -> list[int]:
        safe = 0
        if exempt and self._stops:
            safe = len(self._text.decode([exempt])[0].rstrip("\N{REPLACEMENT CHARACTER}"))
        starts = (text.find(stop, max(0, safe + 1 - len(stop))) for stop in self._stops)
        return [start for start in starts if start >= 0]

    def _could_complete(self, token: int) -> bool:
        if token not in self._suspect:
            # Twice, to show what a decoder puts between tokens. Part of a character gives nothing,
            # or the replacement character.
            (text,) = self._text.decode([[token, token]])
            self._suspect[token] = not text or not self._endings.isdisjoint(text)
        return self._suspect[token]

    def _holds_stop(self, tokens: list[int], exempt: list[int] | None = None) -> bool:
        (text,) = self._text.decode([tokens])
        return bool(self._starts(text, exempt))
