"""gpt-oss: attention with sinks, alternately sliding and full, and biased experts in every layer.

The published checkpoints hold the experts in MXFP4, and all else in bf16.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.layers.moe import MoE, MoESpec
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.family import Config, Family, Tensors, attention_of, layer_of, window_of
from batchspec_kernels.gemm.activation import SWIGLU_ALPHA, SWIGLU_LIMIT

_EXPERT_TENSORS = {
    f"{matrix}_proj{suffix}": (matrix.split("_"), suffix[1:] or "weight")
    for matrix in ("gate_up", "down")
    for suffix in ("", "_blocks", "_scales", "_bias")
}


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    for key, value in {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}.items():
        if getattr(config, key, value) != value:
            raise UnsupportedSetting(f"{key}={getattr(config, key)!r}")
    attention = attention_of(
        config,
        window=window_of(build, config, index),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        sinks=True,
    )
    experts = MoESpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate=config.intermediate_size,
        activation="clamped_swiglu",
        renormalize=True,  # This equals a softmax over the chosen logits.
        bias=True,
    )
    mlp = MoE(build, f"{module}.mlp", config.hidden_size, experts)
    return layer_of(build, module, config, attention, mlp)


def unstack(config: Config, tensors: Tensors) -> Tensors:
    """Each tensor holds all experts, and its outputs alternate between gate and up."""
    for name, tensor in tensors:
        owner, _, stacked = name.rpartition(".")
        if not owner.endswith(".experts") or stacked not in _EXPERT_TENSORS or tensor.ndim < 2:
            yield name, tensor
            continue
        matrices, kind = _EXPERT_TENSORS[stacked]
        for index, expert in enumerate(tensor.mT if kind == "weight" else tensor):
            for first, matrix in enumerate(matrices):
                yield f"{owner}.{index}.{matrix}_proj.{kind}", expert[first :: len(matrices)]


FAMILY = Family(
    model_types=("gpt_oss",),
    architectures=("GptOssForCausalLM",),
    layer=layer,
    rename=lambda name: name.replace(".mlp.router.", ".mlp.gate."),
    unstack=unstack,
)
