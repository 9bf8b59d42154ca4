"""SmolLM3: Llama in which every fourth layer has no RoPE (NoPE)."""

from dataclasses import replace

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.models.family import Config, Family, attention_of, layer_of, mlp_of, window_of


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    attention = attention_of(
        config,
        window=window_of(build, config, index),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    if not config.no_rope_layers[index]:  # Despite the key's name, a 1 means that RoPE applies.
        attention = replace(attention, rope=None)
    mlp = mlp_of(build, module, config, config.mlp_bias)
    return layer_of(build, module, config, attention, mlp)


FAMILY = Family(model_types=("smollm3",), architectures=("SmolLM3ForCausalLM",), layer=layer)
