"""From output tokens to text: detokenization, stop strings, and the bytes of single tokens."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import islice
from typing import TYPE_CHECKING

from batchspec.core.sampling import Sampling, structure_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes generated tokens without their prompt."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._size = len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        self.added_ids = {token.content: id_ for id_, token in added.items()}
        self.skips_special = True
        self._silent = frozenset(self.special_ids.values())
        vocab = tokenizer.get_vocab()
        # SentencePiece drops a text's first space. To keep it, outputs are decoded after the word
        # "a", which is then removed.
        self._anchor = [vocab["▁a"]] if "▁a" in vocab else []
        # SentencePiece also spells rare characters as byte tokens, and one stray byte makes their
        # whole run undecodable.
        names = {f"<0x{byte:02X}>": byte for byte in range(256)}
        self._bytes = {vocab[name]: byte for name, byte in names.items() if name in vocab}
        self._variants: dict[tuple[bool, bool], Detokenizer] = {}

    def for_row(self, sampling: Sampling, new_turn: bool) -> "Detokenizer":
        """The variant of this detokenizer that gives a row's text. Equal variants are one object.

        A new chat turn loses SentencePiece's first space, as in transformers. Structured output
        keeps it, since there the grammar asked for it.
        """
        skip, whole = sampling.skip_special_tokens, new_turn and not structure_of(sampling)
        if (skip, whole) not in self._variants:
            variant = self._variants[skip, whole] = copy(self)
            variant.skips_special = skip
            variant._silent = self._silent if skip else frozenset()
            variant._anchor = [] if whole else self._anchor
        return self._variants[skip, whole]

    def decode(self, outputs: list[list[int]]) -> list[str]:
        """Skipped special tokens, and ids that only pad the model's vocabulary, give no text."""
        if self._bytes:
            outputs = [self._whole_characters(ids) for ids in outputs]
        if self._anchor:
            outputs = [self._anchor + ids for ids in outputs]
        if self._backend is not None:
            # Not `decode_batch`, which would queue behind the reader's work in their thread pool.
            texts = [
                self._backend.decode(ids, skip_special_tokens=self.skips_special) for ids in outputs
            ]
        else:
            visible = [list(self._visible(ids)) for ids in outputs]
            texts = self._tokenizer.batch_decode(visible, clean_up_tokenization_spaces=False)
        return [t.lstrip(" ").removeprefix("a") for t in texts] if self._anchor else list(texts)

    def tail(self, tokens: list[int], size: int) -> list[int]:
        """The last visible tokens, enough to hold the text's last `size` bytes.

        Each visible token has at least one byte.
        """
        return list(islice(self._visible(reversed(tokens)), size + _CHARACTER_BYTES))[::-1]

    def ends_inside_character(self, tokens: list[int]) -> bool:
        text = str(self._tokenizer.decode(self.tail(tokens, 0), clean_up_tokenization_spaces=False))
        return text.endswith("\N{REPLACEMENT CHARACTER}")

    def _whole_characters(self, tokens: list[int]) -> list[int]:
        """Drop the byte tokens of a character that is cut off at either end."""
        start, end = 0, len(tokens)
        while start < end and self._bytes.get(tokens[start], 0) >> 6 == 0b10:
            start += 1
        for back in range(1, min(_CHARACTER_BYTES, end - start + 1)):
            byte = self._bytes.get(tokens[end - back], 0)
            if byte >> 6 != 0b10:
                needed = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
                return tokens[start : end - back if needed > back else end]
        return tokens[start:end]

    def _visible(self, tokens: Iterable[int]) -> Iterable[int]:
        return (token for token in tokens if token < self._size and token not in self._silent)


class StopStrings:
    """Searches for stop strings in output that is still growing."""

    def __init__(self, stops: Sequence[str], text: Detokenizer) -> None:
        self._stops, self._text = stops, text
        self._size = max((len(stop.encode()) for stop in stops), default=0)
        self._endings = {stop[-1] for stop in stops} | {"\N{REPLACEMENT CHARACTER}"}
        self._suspect: dict[int, bool] = {}  # by token: whether it could complete a stop string

    def __bool__(self) -> bool:
        return bool(self._stops)

    def find(self, tokens: list[int], checked: int, least: int = 0, first: int = 0) -> int | None:
        """The length of the shortest prefix that holds a stop string, or None.

        The first `checked` tokens are known to hold none. A stop string that ends within the first
        `least` tokens does not count, nor does one that starts before the character `first`. Every
        prefix is judged on its own, so the answer does not depend on how the tokens were grouped
        into steps. The three tests go from the cheapest to the exact one.
        """
        for end in range(max(checked, least) + 1, len(tokens) + 1):
            if (
                self._could_complete(tokens[end - 1])
                and self._holds_stop(self._text.tail(tokens[:end], self._size))
                and self._holds_stop(tokens[:end], tokens[:least], first)
            ):
                return end
        return None

    def cut(self, text: str, exempt: list[int], first: int = 0) -> str:
        """Cut the text at its first stop string, ignoring any that end within `exempt`.

        `exempt` is the text's first tokens. The search begins at the character `first`.
        """
        return text[: min(self._starts(text, exempt, first), default=len(text))]

    def _starts(self, text: str, exempt: list[int] | None, first: int) -> list[int]:
        safe = 0
        if exempt and self._stops:
            safe = len(self._text.decode([exempt])[0].rstrip("\N{REPLACEMENT CHARACTER}"))
        starts = (text.find(stop, max(first, safe + 1 - len(stop))) for stop in self._stops)
        return [start for start in starts if start >= 0]

    def _could_complete(self, token: int) -> bool:
        if token not in self._suspect:
            # The token is decoded twice over, to show what the decoder puts between tokens. Part of
            # a character decodes to nothing, or to the replacement character.
            (text,) = self._text.decode([[token, token]])
            self._suspect[token] = not text or not self._endings.isdisjoint(text)
        return self._suspect[token]

    def _holds_stop(
        self, tokens: list[int], exempt: list[int] | None = None, first: int = 0
    ) -> bool:
        (text,) = self._text.decode([tokens])
        return bool(self._starts(text, exempt, first))


def token_bytes(tokenizer: "PreTrainedTokenizerBase") -> dict[int, bytes]:
    """The bytes that each token id stands for, which need not be whole characters."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    added = {id_: token.content.encode() for id_, token in tokenizer.added_tokens_decoder.items()}
    names = {id_: name for name, id_ in tokenizer.get_vocab().items() if id_ not in added}
    if any(name.startswith("▁") for name in names.values()):
        return {id_: _sentence_piece(name) for id_, name in names.items()} | added
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    return {id_: _byte_level(name, alphabet) for id_, name in names.items()} | added


def _byte_level(name: str, alphabet: dict[str, int]) -> bytes:
    return bytes(alphabet[c] for c in name) if alphabet.keys() >= set(name) else name.encode()


def _sentence_piece(name: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
