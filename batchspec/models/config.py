"""Reads a model's config, and chooses its backend: the fused path, or transformers' modules."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.layers.rotary import read_rope
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.decoder import outline
from batchspec.models.quantization import with_modelopt_settings, with_stored_format
from batchspec.models.registry import family_of
from batchspec.models.spec import ModelSpec


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = with_modelopt_settings(checkpoint.config(), checkpoint)
    return replace(spec_of(config, checkpoint.name), checkpoint=checkpoint)


def spec_of(config: PreTrainedConfig, name: str) -> ModelSpec:
    try:
        return with_stored_format(_fused_spec(config, name))
    except UnsupportedSetting as setting:
        reason = str(setting)

    from batchspec.models.hf.support import hf_spec  # It takes seconds to import.

    try:
        return hf_spec(config, name, reason)
    except BatchspecError:
        raise
    except Exception as error:  # This happens when a size differs from layer to layer.
        raise BatchspecError(f"{name} ({reason}) is not supported: {error}") from error


def _fused_spec(config: PreTrainedConfig, name: str) -> ModelSpec:
    family_of(config)  # Without one, the config may lack the keys below.
    text = config.get_text_config()
    spec = ModelSpec(
        name=name,
        config=config,
        vocab=text.vocab_size,
        hidden=text.hidden_size,
        layers=text.num_hidden_layers,
        context=_context(text),
        dtype=next((c.dtype for c in (config, text) if isinstance(c.dtype, torch.dtype)), None),
    )
    outline(spec)  # The layers refuse what they cannot run.
    return spec


def _context(config: PreTrainedConfig) -> int:
    positions, rope = int(config.max_position_embeddings), config.rope_parameters or {}
    if rope.get("rope_type") == "yarn":  # Publishers add it without raising the other figure.
        yarn = read_rope(rope, positions, partial=True)
        positions = max(positions, int(yarn["factor"] * yarn["original_max_position_embeddings"]))
    if chunks := getattr(config, "dual_chunk_attention_config", None):
        # Dual chunk attention equals plain attention only within its first chunk.
        first_chunk = chunks["chunk_size"] - chunks["local_size"]
        trained = chunks.get("original_max_position_embeddings") or positions
        positions = min(positions, first_chunk, trained)
    return positions
