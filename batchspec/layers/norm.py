"""RMSNorm, and the residual stream whose additions are fused into it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.layers.weights import WeightLoader
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.fp8 import Quantized
from batchspec_kernels.gemm.norm import RMSNorm

_Pending = tuple[Tensor | None, RMSNorm | None, Tensor | None]  # the arguments of `add`


@dataclass(frozen=True)
class NormSpec:
    eps: float
    zero_centered: bool = False  # The norm multiplies by 1 + weight, as in Gemma 3.

    def build(self, weights: WeightLoader, module: str, size: int) -> RMSNorm:
        name = f"{module}.weight"
        if not self.zero_centered:
            return RMSNorm(weights.tensor(name, size), self.eps)
        weight = weights.empty(size, dtype=torch.float32)  # The sum would round in 16 bits.

        def load(tensor: Tensor) -> None:
            weights.copy(name, weight, slice(None), tensor)
            weight.add_(1)

        weights.expect(name, load)
        return RMSNorm(weight, self.eps)


class ResidualStream:
    """A branch's output waits here until the next norm, whose kernel adds it to `states`."""

    def __init__(self, states: Tensor, kernels: Kernels) -> None:
        self.states = states  # [tokens, hidden], updated in place
        self._kernels = kernels
        self._pending: _Pending = (None, None, None)

    def add(self, delta: Tensor, norm: RMSNorm | None = None, scale: Tensor | None = None) -> None:
        """With a norm, the delta is normalized before it is added. A scale multiplies the sum."""
        assert self._pending[0] is None
        self._pending = (delta, norm, scale)

    def summed(self) -> Tensor:
        delta, norm, scale = self._take()
        if delta is not None:
            self.states += self._kernels.add_rms_norm(delta, norm) if norm else delta
        if scale is not None:
            self.states *= scale
        return self.states

    def normalized(self, norm: RMSNorm) -> Tensor:
        return self._kernels.add_rms_norm(self.states, norm, *self._take())

    def quantized(self, norm: RMSNorm) -> Quantized:
        return self._kernels.quantize_norm(self.states, norm, *self._take())

    def _take(self) -> _Pending:
        pending, self._pending = self._pending, (None, None, None)
        return pending
