"""Reads a model's config, and chooses its path: the fused one, or transformers' own modules."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.layers.rotary import completed
from batchspec.models.quantization import stored_fp8
from batchspec.models.spec import ARCHITECTURES, Experts, ModelSpec, check_attention, unfusable


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    return spec_of(checkpoint.config(), checkpoint.name)


def spec_of(config: PreTrainedConfig, name: str) -> ModelSpec:
    reason: str | None = f"model_type={config.model_type!r}"
    fused = ARCHITECTURES.get(config.model_type)
    if fused and fused in (config.architectures or [fused]):
        spec = _fused_spec(config, name)
        if not (reason := unfusable(spec, config.hidden_act)):
            fp8 = stored_fp8(getattr(config, "quantization_config", None), spec)
            return check_attention(replace(spec, fp8=fp8))

    from batchspec.models.hf.support import hf_spec  # it takes seconds to import

    assert reason is not None
    try:
        return hf_spec(config, name, reason)
    except BatchspecError:
        raise
    except Exception as error:  # as when a size that is read here differs from layer to layer
        raise BatchspecError(f"{name} ({reason}) is not supported: {error}") from error


def _fused_spec(config: PreTrainedConfig, name: str) -> ModelSpec:
    family, heads = config.model_type, config.num_attention_heads
    context = config.max_position_embeddings
    rope = completed(config.rope_parameters or {}, context)
    if rope.get("rope_type") == "yarn":  # its publishers add it without raising the other figure
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    return ModelSpec(
        name=name,
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        context=context,
        windows=_windows(config, name, context),
        dtype=config.dtype if isinstance(config.dtype, torch.dtype) else None,
        eps=config.rms_norm_eps,
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied=bool(config.tie_word_embeddings),
        experts=_experts(config, name),
    )


def _windows(config: PreTrainedConfig, name: str, context: int) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    if window >= context:
        window = 0
    if config.model_type not in ("qwen2", "qwen3"):
        return (window,) * int(config.num_hidden_layers)
    by_type = {"full_attention": 0, "sliding_attention": window}
    if unknown := set(config.layer_types) - set(by_type):
        raise BatchspecError(f"{name}: layer_types={sorted(unknown)} is not supported")
    return tuple(by_type[kind] for kind in config.layer_types)


def _experts(config: PreTrainedConfig, name: str) -> Experts | None:
    layers = frozenset(range(config.num_hidden_layers))
    if config.model_type == "mixtral":
        count, size, renormalise = config.num_local_experts, config.intermediate_size, True
    elif config.model_type == "qwen3_moe" and config.num_experts:
        count, size = config.num_experts, config.moe_intermediate_size
        renormalise, step = config.norm_topk_prob, config.decoder_sparse_step
        layers = frozenset(i for i in layers - set(config.mlp_only_layers) if (i + 1) % step == 0)
    else:
        return None
    if not 1 <= (active := config.num_experts_per_tok) <= count:
        raise BatchspecError(f"{name}: num_experts_per_tok={active}, but it has {count} experts")
    return Experts(count, active, size, renormalise, layers)
