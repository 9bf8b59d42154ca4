"""Decides from a config whether the Transformers backend can run a model."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from batchspec.core.errors import BatchspecError
from batchspec.models.spec import ModelSpec
from batchspec.models.stored_formats import stored_settings
from batchspec.models.text_half import is_image_model

_ATTENTION = {"full_attention", "sliding_attention"}


def hf_spec(config: PreTrainedConfig, name: str, reason: str) -> ModelSpec:
    """`reason` is what the fused path lacks."""
    text = config.get_text_config()
    if problem := _problem(config, text):
        kinds = ", ".join(config.architectures or [config.model_type])
        raise BatchspecError(f"{name} ({kinds}) is not supported: {problem}")
    return ModelSpec(
        name=name,
        config=config,
        vocab=text.vocab_size,
        hidden=text.hidden_size,
        layers=text.num_hidden_layers,
        context=_context(text),
        dtype=config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32,
        hf_reason=reason,
    )


def causal_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config to load: an image model's text half, unless it has a causal LM class."""
    if _causal_class(config) is None and is_image_model(config):
        return config.get_text_config()
    return config


def _causal_class(config: PreTrainedConfig) -> Any:
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return kind if kind and kind.__name__ in (config.architectures or [kind.__name__]) else None


def _problem(config: PreTrainedConfig, text: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if (kind := _causal_class(causal_config(config))) is None:
        if text is not config:
            return "transformers cannot load its text half alone"
        return "it is not a causal language model"
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION
    if others or getattr(kind, "_is_stateful", False):
        which = f", whose {', '.join(sorted(others))} layers are not ordinary attention"
        return "it is a state-space or hybrid model" + which * bool(others)
    if not kind._can_set_attn_implementation():
        return "its code does not use transformers' attention interface"
    if quantization := stored_settings(config):
        method = quantization.get("quant_method")
        return f"only the fused path reads quantized checkpoints, and this one has {method} weights"
    for key in ("max_position_embeddings", "num_attention_heads", "num_hidden_layers"):
        if not isinstance(getattr(text, key, None), int):
            return f"its config has no single {key}"
    return None


def _context(text: PreTrainedConfig) -> int:
    """Past its original context, LongRoPE changes the angles of the whole batch."""
    rope: dict[str, Any] = dict(getattr(text, "rope_parameters", None) or {})
    limits = [text.max_position_embeddings]
    for each in [rope, *(by_type for by_type in rope.values() if isinstance(by_type, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return int(min(limits))
