"""Qwen3 and Qwen3-MoE: Llama with a norm on each head of the queries and keys.

Qwen3-VL has the same decoders, since for text M-RoPE is plain RoPE.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, FeedForward
from batchspec.layers.mlp import read_activation
from batchspec.layers.moe import MoE, MoESpec, unstack_experts
from batchspec.layers.norm import NormSpec
from batchspec.models.family import (
    Config,
    Family,
    Tensors,
    attention_of,
    layer_of,
    mlp_of,
    window_of,
)

_HIDDEN_AT = {"gate_up_proj": 2, "down_proj": 1}  # in stacked experts that have their outputs first


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    attention = attention_of(
        config,
        window=window_of(build, config, index),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=NormSpec(config.rms_norm_eps),
    )
    return layer_of(build, module, config, attention, _feed_forward(build, module, config, index))


def _feed_forward(build: LayerBuilder, module: str, config: Config, index: int) -> FeedForward:
    if (
        "moe" not in config.model_type
        or not config.num_experts
        or index in config.mlp_only_layers
        or (index + 1) % config.decoder_sparse_step
    ):
        return mlp_of(build, module, config)
    experts = MoESpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate=config.moe_intermediate_size,
        activation=read_activation(config.hidden_act),
        renormalize=config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob,
    )
    return MoE(build, f"{module}.mlp", config.hidden_size, experts)


def unstack(config: Config, tensors: Tensors) -> Tensors:
    """Qwen3-VL's published experts have their inputs first. Only their shape tells that."""
    for name, tensor in tensors:
        at = _HIDDEN_AT.get(name.rpartition(".experts.")[2])
        stacked = config.model_type == "qwen3_vl_moe_text" and tensor.ndim == 3
        flipped = stacked and at and tensor.shape[at] != config.hidden_size
        yield from unstack_experts([(name, tensor.mT if flipped else tensor)])


FAMILY = Family(
    model_types=("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    architectures=("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    layer=layer,
    unstack=unstack,
)
