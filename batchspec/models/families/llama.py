"""Llama 2 and 3, and the models that share its layout, such as SmolLM2."""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.models.family import Config, Family, attention_of, layer_of, mlp_of


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    attention = attention_of(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    mlp = mlp_of(build, module, config, config.mlp_bias)
    return layer_of(build, module, config, attention, mlp)


FAMILY = Family(model_types=("llama",), architectures=("LlamaForCausalLM",), layer=layer)
