"""Keeps the control tokens that a message spells as ordinary text.

Before the chat template runs, each such spelling is replaced by a placeholder. Every control token
in the rendered text is then the template's own. That text goes to a copy of the tokenizer which
knows the control tokens by secret names, so that it reads their usual spellings as text.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from batchspec.core.errors import RowError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# No row can guess this number. It has only digits, so filters such as `upper` and `tojson` keep it.
_SECRET = str(10**24 + secrets.randbelow(10**24))
_PLACEHOLDER = re.compile(rf"{_SECRET}(\d{{8}})")


def token_pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches any of these tokens in a text, preferring the longest, as a tokenizer does."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class ControlTokens:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # Some markers of turns, such as DeepSeek's, are not flagged as special. So an added token
        # counts too if the tokenizer lists it or, without such a list, if the template spells it.
        listed = getattr(tokenizer, "chat_control_tokens", None)
        self._ids = {
            token.content: id_
            for id_, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or (token.content.strip() and token.content in (template if listed is None else listed))
        }
        self._spellings = {id_: spelling for spelling, id_ in self._ids.items()}
        self._pattern = token_pattern(self._ids)

    def hide(self, value: Any) -> Any:
        """Copies a message, with a placeholder for each control token that it spells."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: f"{_SECRET}{self._ids[match[0]]:08d}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def first_hidden(self, rendered: str) -> str | None:
        """The first control token for which the rendered text has a placeholder."""
        match = _PLACEHOLDER.search(rendered)
        return self._spellings.get(int(match[1]), match[0]) if match else None

    def tokenize(self, rendered: str) -> list[int]:
        renamed, original_ids = self._renamed
        text = self._pattern.sub(lambda match: _secret_name(self._ids[match[0]]), rendered)
        text = _PLACEHOLDER.sub(lambda match: self._spellings.get(int(match[1]), ""), text)
        ids = renamed.encode(text, add_special_tokens=False).ids
        return [original_ids.get(id_, id_) for id_ in ids]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """The copy of the tokenizer, and the original id of each of its added tokens."""
        if self._backend is None:
            raise RowError(
                "bad_messages: a message spells a control token, which this tokenizer cannot keep "
                "as text; see prompt.sanitize_control_tokens"
            )
        layout = json.loads(self._backend.to_str()) | {"truncation": None, "padding": None}
        for token in layout["added_tokens"]:
            if token["id"] in self._spellings:
                token["content"] = _secret_name(token["id"])
        renamed = Tokenizer.from_str(json.dumps(layout))
        new_ids = {token.content: id_ for id_, token in renamed.get_added_tokens_decoder().items()}
        return renamed, {new_ids[t["content"]]: t["id"] for t in layout["added_tokens"]}


# The Python API builds an encoder for each call, and copying a large tokenizer takes a second.
control_tokens = lru_cache(4)(ControlTokens)


def _secret_name(id_: int) -> str:
    return f"<{id_}:{_SECRET}>"
