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

    def outputs_from(self, first: int) -> "Linear":
        return Linear(self.weight[first:], None if self.bias is None else self.bias[first:])


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor | None  # an EAGLE-1 head's first layer has none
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


class Blanks:
    """Hands out the tensors that a model needs, then fills them from a checkpoint by name."""

    def __init__(self, model: str, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._parts: dict[str, Tensor] = {}  # checkpoint name -> the part of a tensor that it fills
        self.unfilled: set[str] = set()

    def weight(self, module: str, rows: int, *trailing: int) -> Tensor:
        return self._fused({f"{module}.weight": rows}, *trailing)

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool = False) -> Linear:
        """The modules in `outputs`, each with its size, as one product."""

        def names(suffix: str) -> dict[str, int]:
            return {f"{module}.{suffix}": size for module, size in outputs.items()}

        weight = self._fused(names("weight"), inputs)
        return Linear(weight, self._fused(names("bias")) if bias else None)

    def layer(
        self, prefix: str, spec: ModelSpec, inputs: int | None = None, normed: bool = True
    ) -> Layer:
        """`inputs` is the width that attention reads, if that is not the hidden size."""
        attention, mlp, hidden = f"{prefix}.self_attn", f"{prefix}.mlp", spec.hidden
        q, kv, wide = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.intermediate
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        gate_up = {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}
        return Layer(
            attention_norm=self.weight(f"{prefix}.input_layernorm", hidden) if normed else None,
            qkv=self.linear(qkv, inputs or hidden, spec.qkv_bias),
            q_norm=self.weight(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            k_norm=self.weight(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=self.linear({f"{attention}.o_proj": hidden}, q, spec.output_bias),
            mlp_norm=self.weight(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self.linear(gate_up, hidden, spec.mlp_bias),
            down=self.linear({f"{mlp}.down_proj": hidden}, wide, spec.mlp_bias),
        )

    def fill(self, tensors: Iterable[tuple[str, Tensor]], optional: Iterable[str] = ()) -> None:
        """Copy the tensors in one at a time, so that the host never holds the whole model."""
        model = self._model
        for name, tensor in tensors:
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this derived buffer
                continue
            if name not in self._parts:
                raise BatchspecError(
                    f"{model} has a tensor that its config does not explain: {name}"
                )
            if tensor.shape != self._parts[name].shape:
                raise BatchspecError(
                    f"{model}: {name} has shape {list(tensor.shape)}, "
                    f"but the config implies {list(self._parts[name].shape)}"
                )
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise BatchspecError(
                    f"{model}: {name} is quantized ({tensor.dtype}): not supported"
                )
            self._parts[name].copy_(tensor)
            self.unfilled.discard(name)
        self.require(self.unfilled - set(optional))

    def require(self, names: set[str]) -> None:
        if missing := names & self.unfilled:
            raise BatchspecError(
                f"{self._model} lacks {len(missing)} tensors, such as {min(missing)}"
            )

    def _fused(self, sizes: dict[str, int], *trailing: int) -> Tensor:
        whole = torch.empty(sum(sizes.values()), *trailing, dtype=self._dtype, device=self._device)
        self._parts.update(zip(sizes, whole.split(list(sizes.values())), strict=True))
        self.unfilled.update(sizes)
        return whole


def load_weights(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, device: torch.device
) -> Weights:
    blanks = Blanks(spec.name, dtype, device)
    layers = tuple(blanks.layer(f"model.layers.{index}", spec) for index in range(spec.layers))
    norm = blanks.weight("model.norm", spec.hidden)
    embedding = blanks.weight("model.embed_tokens", spec.vocab, spec.hidden)
    head = blanks.weight("lm_head", spec.vocab, spec.hidden)
    # A tied checkpoint may store either name or both; two different tensors are both honoured.
    blanks.fill(tensors, optional=(_EMBEDDING, _HEAD) if spec.tied else ())
    if _EMBEDDING in blanks.unfilled:
        blanks.require({_HEAD})
        embedding = head
    elif _HEAD in blanks.unfilled or (spec.tied and torch.equal(head, embedding)):
        head = embedding
    return Weights(embedding, layers, norm, Linear(head))
