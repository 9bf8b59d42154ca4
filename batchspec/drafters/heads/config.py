"""The settings that all families of heads share: their layers, and the target's taps."""

from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.files import Config
from batchspec.layers.rotary import completed
from batchspec.models.spec import ARCHITECTURES, ModelSpec, check_fused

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
    nested = "transformer_layer_config"  # speculators
    return config.block(nested) if nested in config else config


def layer_spec(config: Config, target: ModelSpec, qk_norm: bool) -> ModelSpec:
    """From the head's own config, with Llama's defaults. Its context is the target's."""
    layer = layer_config(config)
    family = layer.get("model_type", str, "llama")
    hidden, heads = layer.size("hidden_size"), layer.size("num_attention_heads")
    biased = layer.get("attention_bias", bool, False)
    if family not in ARCHITECTURES:
        raise BatchspecError(f"{config.name}: model_type={family!r} is not supported")
    require_same(config, "vocab_size", layer.size("vocab_size"), target.vocab, target)
    spec = ModelSpec(
        name=config.name,
        vocab=target.vocab,
        hidden=hidden,
        intermediate=layer.size("intermediate_size"),
        heads=heads,
        kv_heads=layer.size("num_key_value_heads", heads),
        head_dim=layer.size("head_dim", hidden // heads),
        context=target.context,
        windows=_windows(layer),
        eps=layer.get("rms_norm_eps", float, 1e-6),
        rope=rope_of(layer),
        qkv_bias=layer.get("qkv_bias", bool, biased),
        output_bias=biased,
        mlp_bias=layer.get("mlp_bias", bool, False),
        qk_norm=qk_norm,
        tied=False,
        dtype=None,
    )
    if (quantization := config.values.get("quantization_config")) is not None:
        raise BatchspecError(f"{spec.name}: quantization_config={quantization!r} is not supported")
    return check_fused(spec, layer.get("hidden_act", str, "silu"))


def rope_of(layer: Config) -> dict[str, Any]:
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
    if kind != "yarn":
        return rope
    rope |= {key: given.get(key, float) for key in _YARN_OPTIONS if key in given}
    return completed(rope | {"truncate": given.get("truncate", bool, True)}, positions=1)


def require_same(config: Config, key: str, value: int, wanted: int, target: ModelSpec) -> None:
    if value != wanted:
        raise BatchspecError(
            f"{config.name} is a head for another target: its {key} is {value}, "
            f"and {target.name} needs {wanted}"
        )


def read_taps(config: Config, target: ModelSpec, default: tuple[int, ...]) -> tuple[int, ...]:
    """Some publishers number a layer's output, and others its input."""
    key = "eagle_aux_hidden_state_layer_ids"
    places = [
        (config.block("eagle_config"), key, 1),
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
    taps = found.pop() if found else default
    if not all(0 <= tap <= target.layers for tap in taps):
        raise BatchspecError(
            f"{config.name} is a head for another target: it reads the hidden states "
            f"{list(taps)}, and {target.name} has {target.layers} layers"
        )
    return taps


def _windows(layer: Config) -> tuple[int, ...]:
    count = layer.size("num_hidden_layers", 1)
    # Heads made from a target's config may keep all of its entries.
    kinds = layer.get("layer_types", list, ["full_attention"] * count)[:count]
    if len(kinds) < count or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise BatchspecError(f"{layer.name}: layer_types={kinds} is not supported")
    return tuple(layer.size("sliding_window") if "sliding" in kind else 0 for kind in kinds)
