"""Qwen3.5 and its successors, dense and MoE, and Qwen3-Next.

Three Gated DeltaNet layers precede each attention layer. Attention has an output gate, and rotates
only a part of each head; for text, M-RoPE is plain RoPE. Every norm but the one inside Gated
DeltaNet multiplies by 1 + weight. An MoE layer also has a shared expert.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, FeedForward, TokenMixer
from batchspec.layers.gated_delta_net import DeltaNetSpec, GatedDeltaNet
from batchspec.layers.mlp import read_activation
from batchspec.layers.norm import NormSpec
from batchspec.layers.rotary import read_rope
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.family import Config, Family, attention_of, is_sparse, mlp_of, moe_of

_SIGMOID_GATES = {"swish": False, "silu": False, "sigmoid": True}


def norm_of(config: Config) -> NormSpec:
    return NormSpec(config.rms_norm_eps, zero_centered=True)


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[TokenMixer]:
    kinds = set(config.layer_types)
    if kinds - {"linear_attention"} != {"full_attention"}:
        raise UnsupportedSetting(f"layer_types={sorted(kinds)}")
    mixer = _attention if config.layer_types[index] == "full_attention" else _delta_net
    norm, hidden = norm_of(config), config.hidden_size
    return DecoderLayer(
        mixer_norm=norm.build(build.weights, f"{module}.input_layernorm", hidden),
        mixer=mixer(build, module, config),
        mlp_norm=norm.build(build.weights, f"{module}.post_attention_layernorm", hidden),
        mlp=_feed_forward(build, module, config, index),
    )


def mtp_layer(build: LayerBuilder, module: str, config: Config) -> DecoderLayer[TokenMixer]:
    """The multi-token prediction head has one more attention layer."""
    last = max(i for i, kind in enumerate(config.layer_types) if kind == "full_attention")
    return layer(build, module, config, last)


def _attention(build: LayerBuilder, module: str, config: Config) -> TokenMixer:
    spec = attention_of(
        config,
        rope=read_rope(config.rope_parameters, config.max_position_embeddings, partial=True),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=norm_of(config),
        output_gate=getattr(config, "attn_output_gate", True),
    )
    return Attention(build, f"{module}.self_attn", spec, config.hidden_size)


def _delta_net(build: LayerBuilder, module: str, config: Config) -> TokenMixer:
    if (gate := getattr(config, "output_gate_type", None) or "swish") not in _SIGMOID_GATES:
        raise UnsupportedSetting(f"output_gate_type={gate!r}")
    if read_activation(config.hidden_act) != "silu":  # The convolution has this activation too.
        raise UnsupportedSetting(f"hidden_act={config.hidden_act!r}")
    spec = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
        norm=NormSpec(config.rms_norm_eps),
        sigmoid_gate=_SIGMOID_GATES[gate],
        packed=config.model_type == "qwen3_next",
    )
    return GatedDeltaNet(build, f"{module}.linear_attn", spec, config.hidden_size)


def _feed_forward(build: LayerBuilder, module: str, config: Config, index: int) -> FeedForward:
    is_next = config.model_type == "qwen3_next"  # Only it has dense layers among the sparse.
    sparse = is_sparse(config, index) if is_next else getattr(config, "num_experts", 0)
    if not sparse:
        return mlp_of(build, module, config)
    return moe_of(
        build,
        module,
        config,
        renormalize=config.norm_topk_prob if is_next else True,
        shared_intermediate=config.shared_expert_intermediate_size,
    )


def rename(name: str) -> str | None:
    return None if name.startswith(("model.visual.", "mtp.")) else name


FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
    architectures=(
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3NextForCausalLM",
    ),
    layer=layer,
    final_norm=norm_of,
    rename=rename,
    mtp_layer=mtp_layer,
)
