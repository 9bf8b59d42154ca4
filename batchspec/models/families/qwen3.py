"""Qwen3 and Qwen3-MoE: Llama with a norm on each head of the queries and keys.

Qwen3-VL has the same decoders, since for text M-RoPE is plain RoPE.
"""

import re

from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, FeedForward
from batchspec.layers.moe import unstack_experts
from batchspec.layers.norm import NormSpec
from batchspec.models.family import (
    Config,
    Family,
    Tensors,
    attention_of,
    is_sparse,
    layer_of,
    mlp_of,
    moe_of,
    window_of,
)
from batchspec_kernels.gemm.fp8 import GROUP

# It captures the name of a matrix that stacks all experts, and any suffix that marks its scales.
_STACKED = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)(.*)")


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
    if "moe" not in config.model_type or not is_sparse(config, index):
        return mlp_of(build, module, config)
    renormalize = config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob
    return moe_of(build, module, config, renormalize=renormalize)


def unstack(config: Config, tensors: Tensors) -> Tensors:
    """Qwen3-VL's FP8 checkpoints stack the scales of the experts' blocks as they do the weights."""
    for name, tensor in tensors:
        if config.model_type == "qwen3_vl_moe_text" and (stacked := _STACKED.fullmatch(name)):
            matrix, suffix = stacked.groups()
            parts = unstack_experts([(matrix, _outputs_first(config, matrix, suffix, tensor))])
            yield from ((weight + suffix, part) for weight, part in parts)
        else:
            yield from unstack_experts([(name, tensor)])


def _outputs_first(config: Config, matrix: str, suffix: str, tensor: Tensor) -> Tensor:
    """The published experts have their inputs first, and those that transformers saves do not.

    Only the shape tells which it is. As in transformers, a square matrix has its outputs first.
    """
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    shape = (hidden, inner) if matrix.endswith("down_proj") else (2 * inner, hidden)
    if suffix:
        shape = (shape[0] // GROUP, shape[1] // GROUP)
        # A partial block could span a gate and its up, or hide which axis comes first.
        whole_blocks = hidden % GROUP == inner % GROUP == 0
        if suffix != "_scale_inv" or not whole_blocks or sorted(tensor.shape[1:]) != sorted(shape):
            raise BatchspecError(
                f"{matrix}{suffix}, of shape {list(tensor.shape)}, is not supported: quantized "
                "experts that are stacked in one tensor must be in FP8, with a *_scale_inv for "
                f"whole blocks of {GROUP} by {GROUP}"
            )
    return tensor.mT if tensor.shape[1:] == shape[::-1] != shape else tensor


FAMILY = Family(
    model_types=("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    architectures=("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    layer=layer,
    unstack=unstack,
)
