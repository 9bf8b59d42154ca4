"""What the engine and the fused forward pass need to know about a decoder."""

from dataclasses import dataclass, field
from typing import Any

import torch

from batchspec.core.errors import BatchspecError
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.attention.plan import TALL_ROWS

ARCHITECTURES = {  # of the fused path
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # for each token
    intermediate: int
    renormalise: bool  # whether the active experts' shares sum to 1
    layers: frozenset[int]  # the others have one MLP


@dataclass(frozen=True)
class Fp8:
    """How the layers' weights are held. Embeddings, routers and the head never are in FP8."""

    grouped: bool = False  # a scale for each 128 inputs
    stored: bool = False  # in the checkpoint


@dataclass(frozen=True, kw_only=True)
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
    dtype: torch.dtype | None  # the checkpoint's
    fp8_cache: bool = False
    # Why the model runs on transformers' own modules, if it does. Its attention's sizes are then
    # estimates until it is loaded.
    wrapped: str | None = None
    waits: bool = False  # its pass waits for the device, which no CUDA graph can
    # The rest is for the fused path.
    eps: float = 0.0
    rope: dict[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    experts: Experts | None = None
    fp8: Fp8 | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        return (self.layers, 2, pages, self.kv_heads, PAGE_SIZE, self.head_dim)

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else dtype


def unfusable(spec: ModelSpec, activation: str) -> str | None:
    """A setting that the fused path lacks."""
    rope_type, rotary_share = spec.rope.get("rope_type"), spec.rope.get("partial_rotary_factor", 1)
    for setting, value, supported in [
        ("hidden_act", activation, activation in ("silu", "swish")),
        ("rope_type", rope_type, rope_type in _ROPE_TYPES),
        ("partial_rotary_factor", rotary_share, rotary_share in (1, None)),
    ]:
        if not supported:
            return f"{setting}={value!r}"
    return None


def check_attention(spec: ModelSpec) -> ModelSpec:
    group, ungrouped = divmod(spec.heads, spec.kv_heads)
    for setting, value, supported in [
        ("head_dim", spec.head_dim, spec.head_dim % 2 == 0 and spec.head_dim <= _MAX_HEAD_DIM),
        ("num_key_value_heads", spec.kv_heads, not ungrouped and group <= TALL_ROWS),
    ]:
        if not supported:
            raise BatchspecError(f"{spec.name}: {setting}={value!r} is not supported")
    return spec


def check_fused(spec: ModelSpec, activation: str = "silu") -> ModelSpec:
    """For a draft head, which has no other path."""
    if setting := unfusable(spec, activation):
        raise BatchspecError(f"{spec.name}: {setting} is not supported")
    return check_attention(spec)


def require_fused(spec: ModelSpec, feature: str) -> None:
    if spec.wrapped:
        raise BatchspecError(
            f"{feature} needs the fused path, but {spec.name}, with its {spec.wrapped}, runs on "
            "transformers' own modules"
        )
