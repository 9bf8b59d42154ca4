"""The settings that all kinds of heads share: their layers, and the target states they read."""

from dataclasses import dataclass

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.files import Config
from batchspec.layers.attention import Attention, AttentionSpec
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer, llama_layer
from batchspec.layers.mlp import GatedMLP, read_activation
from batchspec.layers.norm import NormSpec
from batchspec.layers.rotary import Rope, read_rope
from batchspec.models.protocol import BEFORE_FINAL_NORM
from batchspec.models.spec import ModelSpec
from batchspec_kernels.gemm.activation import Activation

# A head's config may name any of these, whose layers all have Llama's tensors.
LLAMA_STYLE = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_YARN_OPTIONS = (
    "attention_factor",
    "attn_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
)


def layer_config(config: Config) -> Config:
    nested = "transformer_layer_config"  # The speculators library writes this.
    return config.block(nested) if nested in config else config


@dataclass(frozen=True, kw_only=True)
class HeadLayers:
    hidden: int
    intermediate: int
    activation: Activation
    mlp_bias: bool
    norm: NormSpec
    attention: tuple[AttentionSpec, ...]  # one for each layer

    @classmethod
    def read(cls, config: Config, target: ModelSpec, qk_norm: bool) -> "HeadLayers":
        """Reads the head's own config, with Llama's defaults."""
        layer = layer_config(config)
        if (family := layer.get("model_type", str, "llama")) not in LLAMA_STYLE:
            raise BatchspecError(f"{config.name}: model_type={family!r} is not supported")
        require_same(config, "vocab_size", layer.size("vocab_size"), target.vocab, target)
        if (method := config.values.get("quantization_config")) is not None:
            raise BatchspecError(f"{config.name}: quantization_config={method!r} is not supported")
        hidden, heads = layer.size("hidden_size"), layer.size("num_attention_heads")
        biased = layer.get("attention_bias", bool, False)
        norm = NormSpec(layer.get("rms_norm_eps", float, 1e-6))
        attention = tuple(
            AttentionSpec(
                heads=heads,
                kv_heads=layer.size("num_key_value_heads", heads),
                head_dim=layer.size("head_dim", hidden // heads),
                rope=rope_of(layer),
                window=window,
                qkv_bias=layer.get("qkv_bias", bool, biased),
                out_bias=biased,
                qk_norm=norm if qk_norm else None,
            )
            for window in _windows(layer)
        )
        return cls(
            hidden=hidden,
            intermediate=layer.size("intermediate_size"),
            activation=read_activation(layer.get("hidden_act", str, "silu")),
            mlp_bias=layer.get("mlp_bias", bool, False),
            norm=norm,
            attention=attention,
        )

    def layer(
        self,
        build: LayerBuilder,
        module: str,
        index: int,
        inputs: int | None = None,
        mixer_norm: bool = True,
    ) -> DecoderLayer[Attention]:
        hidden, attention = self.hidden, self.attention[index]
        sizes = (hidden, self.intermediate)
        mlp = GatedMLP(build, f"{module}.mlp", *sizes, self.activation, self.mlp_bias)
        return llama_layer(build, module, hidden, self.norm, attention, mlp, inputs, mixer_norm)


def rope_of(layer: Config, partial: bool = False) -> Rope:
    given = layer.with_block("rope_scaling").with_block("rope_parameters")
    kind = given.get("rope_type", str, given.get("type", str, "default"))
    if not (base := given.get("rope_theta", float, 10000.0)) > 0:
        raise BatchspecError(f"{layer.name}: rope_theta={base} is not supported")
    rope = {
        "rope_type": kind,
        "rope_theta": base,
        "partial_rotary_factor": given.get("partial_rotary_factor", float, 1.0),
        **{key: given.get(key, float) for key in _ROPE_KEYS.get(kind, ())},
    }
    if kind == "yarn":
        rope |= {key: given.get(key, float) for key in _YARN_OPTIONS if key in given}
        rope["truncate"] = given.get("truncate", bool, True)
    return read_rope(rope, positions=1, partial=partial)


def require_same(config: Config, key: str, value: int, wanted: int, target: ModelSpec) -> None:
    if value != wanted:
        raise BatchspecError(
            f"{config.name} is a head for another target: its {key} is {value}, "
            f"and {target.name} needs {wanted}"
        )


def read_aux_layers(config: Config, target: ModelSpec, default: tuple[int, ...]) -> tuple[int, ...]:
    """Some publishers number a layer's output, and others its input."""
    key = "eagle_aux_hidden_state_layer_ids"
    # No layer's output has the number L. NVIDIA's heads that use it number inputs, and take it for
    # the input of the final norm.
    up_to_norm = target.layers in config.block("eagle_config").get(key, list, [])
    places = [
        (config.block("eagle_config"), key, 0 if up_to_norm else 1),
        (config, key, 0),
        (config.with_block("dflash_config"), "target_layer_ids", 1),
        (config, "aux_hidden_state_layer_ids", 0),
    ]
    found = set()
    for block, key, offset in places:
        if ids := block.get(key, list, []):
            if not all(type(id_) is int for id_ in ids):
                raise BatchspecError(f"{config.name}: {key}={ids} is not a list of layers")
            found.add(tuple(id_ + offset for id_ in ids))
    if len(found) > 1:
        raise BatchspecError(f"{config.name} names the target's layers twice: {sorted(found)}")
    layers = found.pop() if found else default
    if not all(0 <= layer <= target.layers for layer in layers):
        raise BatchspecError(
            f"{config.name} is a head for another target: it reads the hidden states "
            f"{list(layers)}, and {target.name} has {target.layers} layers"
        )
    return tuple(BEFORE_FINAL_NORM if up_to_norm and k == target.layers else k for k in layers)


def _windows(layer: Config) -> tuple[int, ...]:
    count = layer.size("num_hidden_layers", 1)
    # Heads made from a target's config may keep all of its entries.
    kinds = layer.get("layer_types", list, ["full_attention"] * count)[:count]
    if len(kinds) < count or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise BatchspecError(f"{layer.name}: layer_types={kinds} is not supported")
    return tuple(layer.size("sliding_window") if "sliding" in kind else 0 for kind in kinds)
