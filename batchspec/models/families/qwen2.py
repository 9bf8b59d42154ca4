"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

Their image models have the same decoder, since for text M-RoPE is plain RoPE.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.models.family import Config, Family, attention_of, layer_of, mlp_of, window_of


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    attention = attention_of(config, window=window_of(build, config, index), qkv_bias=True)
    return layer_of(build, module, config, attention, mlp_of(build, module, config))


FAMILY = Family(
    model_types=("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    architectures=("Qwen2ForCausalLM",),
    layer=layer,
)
