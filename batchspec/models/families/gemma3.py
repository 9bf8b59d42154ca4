"""Gemma 3, and the text half of its image checkpoints.

Five sliding layers precede each full one, and the two kinds have their own RoPE. Each branch has a
norm before and after it, and every norm multiplies by 1 + weight.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.layers.mlp import GatedMLP, read_activation
from batchspec.layers.norm import NormSpec
from batchspec.layers.rotary import read_rope
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.family import Config, Family, attention_of, window_of
from batchspec_kernels.gemm.norm import RMSNorm


def norm_of(config: Config) -> NormSpec:
    return NormSpec(config.rms_norm_eps, zero_centered=True)


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if value := getattr(config, key, None):
            raise UnsupportedSetting(f"{key}={value!r}")
    hidden, window = config.hidden_size, window_of(build, config, index)
    rope = config.rope_parameters[config.layer_types[index]]
    attention = attention_of(
        config,
        rope=read_rope(rope, config.max_position_embeddings),
        window=window,
        scale=config.query_pre_attn_scalar**-0.5,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=norm_of(config),
    )
    activation = read_activation(config.hidden_activation, "hidden_activation")

    def norm(name: str) -> RMSNorm:
        return norm_of(config).build(build.weights, f"{module}.{name}_layernorm", hidden)

    return DecoderLayer(
        mixer_norm=norm("input"),
        mixer=Attention(build, f"{module}.self_attn", attention, hidden),
        mixer_out_norm=norm("post_attention"),
        mlp_norm=norm("pre_feedforward"),
        mlp=GatedMLP(build, f"{module}.mlp", hidden, config.intermediate_size, activation),
        mlp_out_norm=norm("post_feedforward"),
    )


FAMILY = Family(
    model_types=("gemma3_text", "gemma3"),
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    layer=layer,
    final_norm=norm_of,
    embedding_scale=lambda config: config.hidden_size**0.5,
)
