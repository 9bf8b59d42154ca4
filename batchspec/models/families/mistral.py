"""Mistral and Ministral: Llama without biases, in which some or all layers may slide.

Ministral 3 also scales its queries beyond its original context.
"""

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.models.family import Config, Family, attention_of, layer_of, mlp_of, window_of


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    rope, growth = config.rope_parameters or {}, None
    if config.model_type == "ministral3" and (beta := rope.get("llama_4_scaling_beta")):
        growth = (beta, rope["original_max_position_embeddings"])
    attention = attention_of(config, window=window_of(build, config, index), query_growth=growth)
    return layer_of(build, module, config, attention, mlp_of(build, module, config))


FAMILY = Family(
    model_types=("mistral", "ministral", "ministral3"),
    architectures=("MistralForCausalLM", "MinistralForCausalLM", "Ministral3ForCausalLM"),
    layer=layer,
)
