"""Checks and builds `drafter=model`."""

import os
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

from batchspec.checkpoint import Checkpoint
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.protocol import Drafter
from batchspec.drafters.shape import TreeShape
from batchspec.errors import BatchspecError
from batchspec.models.families import read_spec, spec_of
from batchspec.models.load import load_model
from batchspec.models.protocol import Model
from batchspec.models.spec import ARCHITECTURES, ModelSpec
from batchspec.options import DrafterOptions

# Config keys that only heads have. The first match counts.
_HEAD_KEYS = {
    "dflash": {"dflash_config", "markov_rank", "aux_hidden_state_layer_ids"},
    "glide": {"cross_rope_parameters"},
    "eagle": {"draft_vocab_size", "speculators_model_type", "ttt_length"},
}


def prepare_model(
    options: DrafterOptions, target: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> Callable[[Model], Drafter]:
    shape = TreeShape.of(options)
    source: Any = options.name
    if isinstance(options.name, str | os.PathLike):
        source = checkpoint = Checkpoint.find(os.fspath(options.name))
        _refuse_a_head(checkpoint)
        spec = read_spec(checkpoint)
        _check_tokens(spec, checkpoint, target, tokenizer)
        checkpoint.weight_files()
    elif _is_transformers_model(options.name):
        origin = options.name.name_or_path
        spec = spec_of(options.name.config, origin or type(options.name).__name__)
        _check_tokens(spec, _origin(origin), target, tokenizer)
    else:
        raise BatchspecError(
            "a draft model is a Hub name, a folder or a transformers model, "
            f"not {type(options.name).__name__}"
        )

    def build(on: Model) -> Drafter:
        decoder = load_model(spec, source, on.dtype, on.device, invariant=False)
        return ModelDrafter(shape, decoder, on.spec.vocab)

    return build


def _is_transformers_model(value: object) -> bool:
    from transformers import PreTrainedModel  # takes seconds, unless the caller has such a model

    return isinstance(value, PreTrainedModel)


def _refuse_a_head(checkpoint: Checkpoint) -> None:
    config = checkpoint.read_json("config.json")
    for kind, keys in _HEAD_KEYS.items():
        if config.get("model_type") in (None, *ARCHITECTURES) and not keys.isdisjoint(config):
            raise BatchspecError(f"{checkpoint.name} is a draft head; use drafter={kind}")


def _origin(name: str | None) -> Checkpoint | None:
    """Where a model in memory was loaded from, if that is known and still there."""
    try:
        return Checkpoint.find(name) if name else None
    except BatchspecError:
        return None


def _check_tokens(
    draft: ModelSpec,
    checkpoint: Checkpoint | None,
    target: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
) -> None:
    if checkpoint is None or not checkpoint.has_tokenizer:
        if draft.vocab != target.vocab:
            raise BatchspecError(
                f"the draft model {draft.name} comes with no tokenizer, and its vocabulary of "
                f"{draft.vocab} tokens is not that of {target.name}, which has {target.vocab}"
            )
        return
    ours, theirs = tokenizer.get_vocab(), checkpoint.tokenizer().get_vocab()
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: (entry[1], entry[0]))
        raise BatchspecError(
            f"the draft model {draft.name} and {target.name} have different tokenizers: {token!r} "
            f"has id {theirs.get(token)} in the first and {ours.get(token)} in the second"
        )
