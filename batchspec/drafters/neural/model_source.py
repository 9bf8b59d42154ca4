"""Finds a draft model, and checks that its tokens are the target's."""

import os
from typing import Any

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.drafters.heads.config import LLAMA_STYLE
from batchspec.drafters.protocol import DrafterConfig
from batchspec.models.config import read_spec, spec_of
from batchspec.models.spec import ModelSpec

# Only heads have these config keys. The first match counts.
_HEAD_KEYS = {
    "dflash": {"dflash_config", "markov_rank", "aux_hidden_state_layer_ids"},
    "glide": {"cross_rope_parameters"},
    "eagle": {"draft_vocab_size", "speculators_model_type", "ttt_length"},
}


def find_draft_model(setup: DrafterConfig) -> tuple[ModelSpec, Any]:
    """Returns the draft model's spec, and the checkpoint or transformers model to load it from."""
    name = setup.options.name
    if isinstance(name, str | os.PathLike):
        checkpoint = Checkpoint.find(os.fspath(name))
        _refuse_a_head(checkpoint)
        spec = read_spec(checkpoint)
        _check_tokens(spec, checkpoint, setup)
        checkpoint.weight_files()
        return spec, checkpoint
    if not _is_transformers_model(name):
        raise BatchspecError(
            "a draft model is a Hub name, a folder or a transformers model, "
            f"not {type(name).__name__}"
        )
    spec = spec_of(name.config, name.name_or_path or type(name).__name__)
    _check_tokens(spec, _origin(name.name_or_path), setup)
    return spec, name


def _is_transformers_model(value: object) -> bool:
    from transformers import PreTrainedModel  # This takes seconds, unless the caller has a model.

    return isinstance(value, PreTrainedModel)


def _refuse_a_head(checkpoint: Checkpoint) -> None:
    config = checkpoint.read_json("config.json")
    if "backbone_hidden_size" in config:
        raise BatchspecError(f"{checkpoint.name} is a Gemma 4 assistant; use drafter=assistant")
    for kind, keys in _HEAD_KEYS.items():
        if config.get("model_type") in (None, *LLAMA_STYLE) and not keys.isdisjoint(config):
            raise BatchspecError(f"{checkpoint.name} is a draft head; use drafter={kind}")


def _origin(name: str | None) -> Checkpoint | None:
    """Returns where a model in memory was loaded from, if that is known and still there."""
    try:
        return Checkpoint.find(name) if name else None
    except (BatchspecError, Incomplete):
        return None


def _check_tokens(draft: ModelSpec, checkpoint: Checkpoint | None, setup: DrafterConfig) -> None:
    target = setup.target
    if checkpoint is None or not checkpoint.has_tokenizer:
        if draft.vocab != target.vocab:
            raise BatchspecError(
                f"the draft model {draft.name} comes with no tokenizer, and its vocabulary of "
                f"{draft.vocab} tokens is not that of {target.name}, which has {target.vocab}"
            )
        return
    ours, theirs = setup.tokenizer.get_vocab(), checkpoint.tokenizer().get_vocab()
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: (entry[1], entry[0]))
        raise BatchspecError(
            f"the draft model {draft.name} and {target.name} have different tokenizers: {token!r} "
            f"has id {theirs.get(token)} in the first and {ours.get(token)} in the second"
        )
