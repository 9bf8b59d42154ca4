"""The weights of the fused forward pass."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    scales: Tensor | None = None  # [1 or groups of inputs, out] fp32, if the weight is in FP8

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
    router: Linear | None = None  # with one, `gate_up` and `down` hold each expert's rows in turn


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Linear
