"""What a family provides, and the readers of the config keys that many families share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.attention import Attention, AttentionSpec
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, FeedForward, TokenMixer, llama_layer
from batchspec.layers.mlp import GatedMLP, read_activation
from batchspec.layers.moe import MoE, MoESpec, unstack_experts
from batchspec.layers.norm import NormSpec
from batchspec.layers.rotary import read_rope

Config = Any  # transformers' config of the text model, whose keys differ by family
Tensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]  # A config that lists architectures must name one of these.
    # Builds the layer with this index, whose tensors lie under this module name. It raises
    # UnsupportedSetting for a config that must run on the Transformers backend.
    layer: Callable[[LayerBuilder, str, Config, int], DecoderLayer[TokenMixer]]
    final_norm: Callable[[Config], NormSpec] = lambda config: NormSpec(config.rms_norm_eps)
    embedding_scale: Callable[[Config], float] = lambda config: 1.0
    logit_softcap: Callable[[Config], float | None] = lambda config: None
    # Translates a checkpoint's tensor name to the one that the layers declare. None skips it.
    # By then an image checkpoint's names are those of its text half.
    rename: Callable[[str], str | None] = lambda name: name
    # Splits the renamed tensors that hold several matrices, such as all experts or a fused QKV.
    unstack: Callable[[Config, Tensors], Tensors] = lambda config, tensors: unstack_experts(tensors)
    # Builds the layer of the checkpoint's own multi-token prediction head, if the family has one.
    mtp_layer: Callable[[LayerBuilder, str, Config], DecoderLayer[Any]] | None = None


def attention_of(config: Config, **settings: Any) -> AttentionSpec:
    """Reads the usual keys. `settings` gives the family's own, and may replace `rope`."""
    if "rope" not in settings:
        settings["rope"] = read_rope(config.rope_parameters or {}, config.max_position_embeddings)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = config.num_key_value_heads
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **settings)


def window_of(build: LayerBuilder, config: Config, index: int) -> int:
    """Returns a layer's sliding window, or 0. Without `layer_types`, every layer slides."""
    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[index] if layer_types else "sliding_attention"
    if layer_type not in ("full_attention", "sliding_attention"):
        raise BatchspecError(f"{build.weights.model}: layer_types={[layer_type]} is not supported")
    window = getattr(config, "sliding_window", None) or 0
    return window if layer_type == "sliding_attention" else 0


def mlp_of(build: LayerBuilder, module: str, config: Config, bias: bool = False) -> GatedMLP:
    sizes = (config.hidden_size, config.intermediate_size)
    return GatedMLP(build, f"{module}.mlp", *sizes, read_activation(config.hidden_act), bias)


def is_sparse(config: Config, index: int) -> bool:
    """Tells whether a layer has experts, by the keys with which Qwen's configs make some dense."""
    dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    return bool(config.num_experts) and not dense


def moe_of(build: LayerBuilder, module: str, config: Config, **settings: Any) -> MoE:
    """Reads the keys under Qwen's names. `settings` gives the other fields of `MoESpec`."""
    spec = MoESpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate=config.moe_intermediate_size,
        activation=read_activation(config.hidden_act),
        **settings,
    )
    return MoE(build, f"{module}.mlp", config.hidden_size, spec)


def layer_of(
    build: LayerBuilder, module: str, config: Config, attention: AttentionSpec, mlp: FeedForward
) -> DecoderLayer[Attention]:
    norm = NormSpec(config.rms_norm_eps)
    return llama_layer(build, module, config.hidden_size, norm, attention, mlp)
