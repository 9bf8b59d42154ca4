"""From output tokens to text."""

from collections.abc import Iterable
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
        vocab = tokenizer.get_vocab()
        # SentencePiece drops a text's first space, so outputs are decoded behind a word.
        self._anchor = [vocab["▁a"]] if "▁a" in vocab else []
        # It also spells rare characters as byte tokens, and one stray byte spoils their whole run.
        names = {f"<0x{byte:02X}>": byte for byte in range(256)}
        self._bytes = {vocab[name]: byte for name, byte in names.items() if name in vocab}

    def decode(self, outputs: list[list[int]]) -> list[str]:
        """Special tokens, and ids that only pad the model's vocabulary, give no text."""
        if self._bytes:
            outputs = [self._whole_characters(ids) for ids in outputs]
        if self._anchor:
            outputs = [self._anchor + ids for ids in outputs]
        if self._backend is not None:
            # Not `decode_batch`, which would queue behind the reader's work in their thread pool.
            texts = [self._backend.decode(ids, skip_special_tokens=True) for ids in outputs]
        else:
            visible = [list(self._visible(ids)) for ids in outputs]
            texts = self._tokenizer.batch_decode(visible, clean_up_tokenization_spaces=False)
        return [t.lstrip(" ").removeprefix("a") for t in texts] if self._anchor else list(texts)

    def tail(self, tokens: list[int], size: int) -> list[int]:
        """Enough of the last tokens to hold the text's last `size` bytes: each has at least one."""
        return list(islice(self._visible(reversed(tokens)), size + _CHARACTER_BYTES))[::-1]

    def _whole_characters(self, tokens: list[int]) -> list[int]:
        """Without the byte tokens of a character that is cut off at either end."""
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
