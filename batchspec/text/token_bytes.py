"""The bytes that each token stands for, which need not be whole characters."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


def token_bytes(tokenizer: "PreTrainedTokenizerBase") -> dict[int, bytes]:
    added = {id_: token.content.encode() for id_, token in tokenizer.added_tokens_decoder.items()}
    names = {id_: name for name, id_ in tokenizer.get_vocab().items() if id_ not in added}
    spell = _sentence_piece if any(name.startswith("▁") for name in names.values()) else _byte_level
    return {id_: spell(name) for id_, name in names.items()} | added


def _byte_level(name: str) -> bytes:
    return bytes(_BYTES[c] for c in name) if _BYTES.keys() >= set(name) else name.encode()


def _sentence_piece(name: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
