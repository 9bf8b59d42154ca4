"""Mixtral: Mistral with a mixture of experts in every layer."""

import re

from batchspec.layers.attention import Attention
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.layers.mlp import read_activation
from batchspec.layers.moe import MoE, MoESpec
from batchspec.models.family import Config, Family, attention_of, layer_of

_EXPERT_MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    experts = MoESpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate=config.intermediate_size,
        activation=read_activation(config.hidden_act),
        renormalize=True,
    )
    attention = attention_of(config, window=config.sliding_window or 0)
    mlp = MoE(build, f"{module}.mlp", config.hidden_size, experts)
    return layer_of(build, module, config, attention, mlp)


def rename(name: str) -> str:
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _EXPERT_MATRICES[match[0]], name)


FAMILY = Family(
    model_types=("mixtral",), architectures=("MixtralForCausalLM",), layer=layer, rename=rename
)
