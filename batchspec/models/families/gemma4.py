"""Gemma 4, dense and MoE, without the small models' per-layer embeddings and reused KV.

Five sliding layers precede each full one, which has fewer and wider KV heads and may take its
values from the keys' projection. Queries, keys and values have norms, and scores are not scaled.
Each branch has a norm before and after it, and a learned scalar multiplies each layer's result.
"""

from typing import TypeVar

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.attention import Attention, AttentionSpec
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, FeedForward, TokenMixer
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.mlp import GatedMLP, read_activation
from batchspec.layers.moe import Experts, MoESpec
from batchspec.layers.norm import NormSpec, ResidualStream
from batchspec.layers.rotary import read_rope
from batchspec.models.family import Config, Family, attention_of, window_of
from batchspec_kernels.gemm.norm import RMSNorm

Mixer = TypeVar("Mixer", bound=TokenMixer)


def layer(build: LayerBuilder, module: str, config: Config, index: int) -> DecoderLayer[Attention]:
    model = build.weights.model
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if value := getattr(config, key, 0):
            raise BatchspecError(
                f"{model}: {key}={value}, as in Gemma 4 E2B and E4B, is not supported"
            )
    if config.use_bidirectional_attention == "all":
        raise BatchspecError(f"{model}: use_bidirectional_attention='all' is not supported")
    spec = attention_spec(build, config, index)
    attention = Attention(build, f"{module}.self_attn", spec, config.hidden_size)
    return layer_around(build, module, config, attention)


def attention_spec(build: LayerBuilder, config: Config, index: int) -> AttentionSpec:
    kind = config.layer_types[index]
    return attention_of(
        config.per_layer_config[index],
        window=window_of(build, config, index),
        rope=read_rope(config.rope_parameters[kind], config.max_position_embeddings),
        scale=1.0,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=NormSpec(config.rms_norm_eps),
        v_norm=True,
        k_as_v=config.attention_k_eq_v and kind == "full_attention",
    )


def layer_around(
    build: LayerBuilder, module: str, config: Config, mixer: Mixer
) -> DecoderLayer[Mixer]:
    sparse = getattr(config, "enable_moe_block", False)
    mlp: FeedForward = (_MlpAndExperts if sparse else _mlp)(build, module, config)
    return DecoderLayer(
        mixer_norm=_norm(build, module, config, "input_layernorm"),
        mixer=mixer,
        mixer_out_norm=_norm(build, module, config, "post_attention_layernorm"),
        mlp_norm=_norm(build, module, config, "pre_feedforward_layernorm"),
        mlp=mlp,
        mlp_out_norm=None if sparse else _norm(build, module, config, "post_feedforward_layernorm"),
        out_scale=build.weights.tensor(f"{module}.layer_scalar", 1),
    )


def _norm(build: LayerBuilder, module: str, config: Config, name: str) -> RMSNorm:
    norm = NormSpec(config.rms_norm_eps)
    return norm.build(build.weights, f"{module}.{name}", config.hidden_size)


def _mlp(build: LayerBuilder, module: str, config: Config) -> GatedMLP:
    activation = read_activation(config.hidden_activation, "hidden_activation")
    sizes = (config.hidden_size, config.intermediate_size)
    return GatedMLP(build, f"{module}.mlp", *sizes, activation)


class _MlpAndExperts:
    """The dense MLP, the router and the experts each read the stream through their own norm.

    It applies the branch's last norm itself, in the kernel that adds the two results.
    """

    def __init__(self, build: LayerBuilder, module: str, config: Config) -> None:
        weights, hidden, count = build.weights, config.hidden_size, config.num_experts
        spec = MoESpec(
            experts=count,
            top_k=config.top_k_experts,
            intermediate=config.moe_intermediate_size,
            activation=read_activation(config.hidden_activation, "hidden_activation"),
            renormalize=True,
        )
        self.shared = _mlp(build, module, config)
        self.experts = Experts(build, f"{module}.experts", hidden, spec)
        self.router = build.linear(LinearSpec({f"{module}.router.proj": count}, hidden), False)
        self.activation_width = self.experts.activation_width + 4 * hidden
        self._expert_scales = weights.tensor(f"{module}.router.per_expert_scale", count)
        # The router's scale and 1 / sqrt(hidden) make the weight of its norm.
        scale = weights.empty(hidden, dtype=torch.float32)
        weights.expect_into(f"{module}.router.scale", scale)

        def divide() -> None:
            scale.mul_(hidden**-0.5)

        weights.after_loading(divide)
        self._router_norm = RMSNorm(scale, config.rms_norm_eps)
        self._experts_norm = _norm(build, module, config, "pre_feedforward_layernorm_2")
        self._shared_out_norm, self._experts_out_norm, self._out_norm = (
            _norm(build, module, config, f"post_feedforward_layernorm{suffix}")
            for suffix in ("_1", "_2", "")
        )
        self._kernels = build.kernels

    def __call__(self, stream: ResidualStream, norm: RMSNorm, batch: Batch | None) -> Tensor:
        add_rms_norm = self._kernels.add_rms_norm
        shared = add_rms_norm(self.shared(stream, norm, batch), self._shared_out_norm)
        logits = self.router(stream.normalized(self._router_norm))
        x = stream.normalized(self._experts_norm)
        routed = self.experts(x, logits, batch, self._expert_scales)
        return add_rms_norm(shared, self._out_norm, routed, self._experts_out_norm)


FAMILY = Family(
    model_types=("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    architectures=(
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ),
    layer=layer,
    embedding_scale=lambda config: config.hidden_size**0.5,
    logit_softcap=lambda config: config.final_logit_softcapping,
)
