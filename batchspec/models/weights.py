"""Strict loading of Hugging Face tensors into the fused layout of the forward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchspec.errors import BatchspecError
from batchspec.models.spec import ModelSpec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Linear


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.offset_keys():
                    yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise BatchspecError(f"cannot read the weights in {file}: {error}") from error


def load_weights(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, device: torch.device
) -> Weights:
    """Copy the tensors in one at a time, so that the host never holds the whole model."""
    targets: dict[str, Tensor] = {}  # checkpoint name -> the part of a fused tensor that it fills

    def fused(sizes: dict[str, int], *trailing: int) -> Tensor:
        whole = torch.empty(sum(sizes.values()), *trailing, dtype=dtype, device=device)
        targets.update(zip(sizes, whole.split(list(sizes.values())), strict=True))
        return whole

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        def names(suffix: str) -> dict[str, int]:
            return {f"{prefix}.{name}_proj.{suffix}": size for name, size in outputs.items()}

        return Linear(fused(names("weight"), inputs), fused(names("bias")) if bias else None)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv, wide = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.intermediate
        return Layer(
            attention_norm=fused({f"{prefix}.input_layernorm.weight": spec.hidden}),
            qkv=linear(attention, {"q": q, "k": kv, "v": kv}, spec.hidden, spec.qkv_bias),
            q_norm=fused({f"{attention}.q_norm.weight": spec.head_dim}) if spec.qk_norm else None,
            k_norm=fused({f"{attention}.k_norm.weight": spec.head_dim}) if spec.qk_norm else None,
            output=linear(attention, {"o": spec.hidden}, q, spec.output_bias),
            mlp_norm=fused({f"{prefix}.post_attention_layernorm.weight": spec.hidden}),
            gate_up=linear(mlp, {"gate": wide, "up": wide}, spec.hidden, spec.mlp_bias),
            down=linear(mlp, {"down": spec.hidden}, wide, spec.mlp_bias),
        )

    layers = tuple(layer(f"model.layers.{index}") for index in range(len(spec.windows)))
    norm = fused({"model.norm.weight": spec.hidden})
    embedding = fused({_EMBEDDING: spec.vocab}, spec.hidden)
    head = fused({_HEAD: spec.vocab}, spec.hidden)
    missing = _fill(targets, tensors, spec.name)
    # A tied checkpoint may store either name or both; two different tensors are both honoured.
    if spec.tied and _HEAD in missing and _EMBEDDING not in missing:
        head, missing = embedding, missing - {_HEAD}
    elif spec.tied and _EMBEDDING in missing and _HEAD not in missing:
        embedding, missing = head, missing - {_EMBEDDING}
    elif spec.tied and torch.equal(head, embedding):
        head = embedding
    if missing:
        raise BatchspecError(f"{spec.name} lacks {len(missing)} tensors, such as {min(missing)}")
    return Weights(embedding, layers, norm, Linear(head))


def _fill(
    targets: dict[str, Tensor], tensors: Iterable[tuple[str, Tensor]], model: str
) -> set[str]:
    """Returns the names that stayed unfilled."""
    missing = set(targets)
    for name, tensor in tensors:
        if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this derived buffer
            continue
        if name not in targets:
            raise BatchspecError(f"{model} has a tensor that its config does not explain: {name}")
        if tensor.shape != targets[name].shape:
            raise BatchspecError(
                f"{model}: {name} has shape {list(tensor.shape)}, "
                f"but the config implies {list(targets[name].shape)}"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise BatchspecError(f"{model}: {name} is quantized ({tensor.dtype}): not supported")
        targets[name].copy_(tensor)
        missing.discard(name)
    return missing
