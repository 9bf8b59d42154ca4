"""What the forward pass needs to know about a decoder, and the refusal of what it cannot run."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from batchspec.checkpoint import Checkpoint
from batchspec.errors import BatchspecError
from batchspec_kernels.paging import PAGE_SIZE
from batchspec_kernels.tiles import TALL_ROWS

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ROPE_TYPES = ("default", "llama3")
_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class ModelSpec:
    name: str
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    windows: tuple[int, ...]  # per layer, the sliding window; 0 for full attention
    eps: float
    rope: dict[str, Any]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: torch.dtype | None  # the checkpoint's

    @property
    def layers(self) -> int:
        return len(self.windows)

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        return (self.layers, 2, pages, self.kv_heads, PAGE_SIZE, self.head_dim)


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    raw = checkpoint.read_json("config.json")
    _check_family(checkpoint.name, raw.get("model_type"), raw.get("architectures"))
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # config validation has its own hierarchy of errors
        raise BatchspecError(f"cannot read the config of {checkpoint.name}: {error}") from error
    return spec_of(config, checkpoint.name)


def spec_of(config: PreTrainedConfig, name: str) -> ModelSpec:
    family = config.model_type
    _check_family(name, family, config.architectures)
    rope: dict[str, Any] = dict(config.rope_parameters or {})
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    spec = ModelSpec(
        name=name,
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        windows=_windows(config, name),
        eps=config.rms_norm_eps,
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied=bool(config.tie_word_embeddings),
        dtype=config.dtype if isinstance(config.dtype, torch.dtype) else None,
    )
    return check_supported(spec, config.hidden_act, getattr(config, "quantization_config", None))


def check_supported(
    spec: ModelSpec, activation: str = "silu", quantization: object = None
) -> ModelSpec:
    rope_type, rotary_share = spec.rope.get("rope_type"), spec.rope.get("partial_rotary_factor", 1)
    group, ungrouped = divmod(spec.heads, spec.kv_heads)
    for setting, value, supported in [
        ("quantization_config", quantization, quantization is None),
        ("hidden_act", activation, activation in ("silu", "swish")),
        ("rope_type", rope_type, rope_type in _ROPE_TYPES),
        ("partial_rotary_factor", rotary_share, rotary_share in (1, None)),
        ("head_dim", spec.head_dim, spec.head_dim % 2 == 0 and spec.head_dim <= _MAX_HEAD_DIM),
        ("num_key_value_heads", spec.kv_heads, not ungrouped and group <= TALL_ROWS),
    ]:
        if not supported:
            raise BatchspecError(f"{spec.name}: {setting}={value!r} is not supported")
    return spec


def _check_family(name: str, family: str | None, architectures: list[str] | None) -> None:
    expected = ARCHITECTURES.get(family or "")
    if expected is None or expected not in (architectures or [expected]):
        raise BatchspecError(
            f"{name}: the architecture {', '.join(architectures or ['?'])} (model_type {family}) "
            f"is not supported. Supported: {', '.join(ARCHITECTURES.values())}"
        )


def _windows(config: PreTrainedConfig, name: str) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    if window >= config.max_position_embeddings:
        window = 0
    if config.model_type in ("llama", "mistral"):
        return (window,) * int(config.num_hidden_layers)
    by_type = {"full_attention": 0, "sliding_attention": window}
    if unknown := set(config.layer_types) - set(by_type):
        raise BatchspecError(f"{name}: layer_types={sorted(unknown)} is not supported")
    return tuple(by_type[kind] for kind in config.layer_types)
