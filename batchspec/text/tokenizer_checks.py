"""Finds the ways in which a checkpoint's tokenizer would change a prompt unasked."""

import logging
from typing import TYPE_CHECKING

from batchspec.core.checkpoint import Checkpoint, round_trip
from batchspec.core.errors import BatchspecError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# Normalizers and small vocabularies change text of these kinds.
_SAMPLES = ("a\n\nb", "a\tb", "a    b", "x² ½", "é中🦜")


def refuse_hidden_format(checkpoint: Checkpoint, has_template: bool, chat: bool | None) -> None:
    """Refuses to send raw text, unasked, to a model whose chat format is not a template."""
    if chat is None and not has_template and (checkpoint.folder / "tekken.json").is_file():
        raise BatchspecError(
            f"{checkpoint.name} has no chat template, since tekken.json leaves its chat format to "
            "Mistral's own library. Add a chat_template.jinja to a copy of the model, or set "
            "prompt.chat=false and begin each prompt with <s>"
        )


def warn_of_changes(tokenizer: "PreTrainedTokenizerBase") -> None:
    for sample in _SAMPLES:
        if (returned := round_trip(tokenizer, sample)) != sample:
            log.warning("the tokenizer changes some text: it reads %r as %r", sample, returned)
    if tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]:
        log.warning(
            "the tokenizer ends raw text with %s, unless prompt.add_special_tokens=false",
            tokenizer.eos_token,
        )
    if tokenizer.split_special_tokens:
        log.warning(
            "the tokenizer sets split_special_tokens, so it reads special tokens as plain text, "
            "even those that a chat template writes"
        )
