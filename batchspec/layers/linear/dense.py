"""Linear layers whose weights are in the model's dtype.

A batch-invariant one uses cuBLAS if that passes the probe, and otherwise a slower Triton kernel
that is invariant by construction. Without split-K, cuBLAS is ten times too slow for some shapes at
few rows, and it cannot apply an MLP's gate. Triton kernels take over at the row counts where they
are faster with the same bits.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from batchspec.core.errors import BatchspecError
from batchspec.device.graph_pool import GraphPool
from batchspec.device.padding import PART_ROWS, padded_sizes
from batchspec.layers.linear import cublas
from batchspec.layers.linear.autotune import Matmul, Tuner, cancelling_probe, probe_inputs
from batchspec.layers.linear.base import Activations, Linear, LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.layers.weights import WeightLoader
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.dense import matmul
from batchspec_kernels.gemm.gated import can_fuse, gated_matmul
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.norm import RMSNorm

log = logging.getLogger(__name__)

_FEW_ROWS, _ENOUGH_ROWS = 128, 256
_FEW_OUTPUTS = 1024  # A router or a rank's slice gives cuBLAS too few tiles at any row count.


def _triton(x: Tensor, weight: Tensor, narrow: bool = False) -> Tensor:
    matmul(x, weight, out := x.new_empty(len(x), len(weight)), narrow)
    return out


_narrow = partial(_triton, narrow=True)


def _unprobed(x: Tensor, weight: Tensor) -> Tensor:
    raise AssertionError("a batch-invariant layer must be calibrated before it runs")


@dataclass(frozen=True)
class _Dispatch:
    """Which kernel runs at each row count."""

    usual: Matmul
    narrow: set[int] = field(default_factory=set)
    fused_gate: set[int] = field(default_factory=set)


class DenseLinear(Linear):
    def __init__(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, invariant: bool
    ) -> None:
        super().__init__(spec, weights, kernels)
        self.weight = weights.stacked(spec.tensors("weight"), spec.inputs, padding=spec.padding)
        self._invariant = invariant and self.weight.is_cuda
        self._dispatch = _Dispatch(_unprobed if self._invariant else linear)

    def __call__(self, x: Activations) -> Tensor:
        assert isinstance(x, Tensor)
        dispatch = self._dispatch
        kernel: Matmul = _narrow if len(x) in dispatch.narrow else dispatch.usual
        return self._biased(kernel(x, self.weight))

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Tensor:
        return stream.normalized(norm)

    def gated(self, x: Activations) -> Tensor:
        assert self._activation and isinstance(x, Tensor)
        if min(len(x), PART_ROWS) in self._dispatch.fused_gate:
            return self._split.gather(gated_matmul(x, self.weight, self._activation))
        return self._split.gather(self._kernels.act_and_mul(self(x), self._activation))

    def grouped(self, x: Tensor, routes: Routes, load: int) -> Tensor:
        out = self._pair_outputs(x, routes)
        self._kernels.expert_matmul(
            x, None, self.weight, None, out, routes, load, self._activation, self.bias
        )
        return out

    def outputs_from(self, x: Activations, first: int) -> Tensor:
        if self._invariant:  # A part of the weight has another shape, which was not probed.
            return super().outputs_from(x, first)
        assert isinstance(x, Tensor)
        out = linear(x, self.weight[first:])
        return out if self.bias is None else out.add_(self.bias[first:])

    def calibrate(self, alike: Sequence[Self], graph_pool: GraphPool) -> None:
        if not self._invariant:
            return
        x = probe_inputs(PART_ROWS, self.inputs, self.weight.dtype, self.weight.device)
        tuner = Tuner(x, [layer.weight for layer in alike], graph_pool)
        if self._may_use_cublas(x):
            dispatch = _Dispatch(cublas.cublas_matmul, _narrow_rows(tuner, x, len(self.weight)))
        else:
            dispatch = _Dispatch(_triton)
            log.warning(
                "cuBLAS is not batch-invariant here for weights of shape %s; "
                "they use a slower Triton kernel that is",
                list(self.weight.shape),
            )
        dispatch.fused_gate.update(self._fused_gate_rows(dispatch.usual, tuner))
        for layer in alike:
            layer._dispatch = dispatch

    def _may_use_cublas(self, x: Tensor) -> bool:
        """A slice must also give the bits that the whole weight would give on one GPU."""
        if self._split.size == 1:
            return cublas.is_batch_invariant(x, self.weight)
        whole = probe_inputs(self.whole_outputs, self.inputs, x.dtype, x.device)
        own = whole[: min(len(self.weight), len(whole))]
        usual = cublas.cublas_matmul if cublas.is_batch_invariant(x, whole) else _triton
        expected = usual(x, whole)[:, : len(own)]
        invariant = cublas.is_batch_invariant(x, self.weight)
        if invariant and torch.equal(cublas.cublas_matmul(x, own), expected):
            return True
        if torch.equal(_triton(x, own), expected):
            return False
        raise BatchspecError(
            f"with engine.gpus={self._split.size}, no kernel gives weights of shape "
            f"{list(whole.shape)} the results that they have on one GPU; try another count"
        )

    def _fused_gate_rows(self, usual: Matmul, tuner: Tuner) -> list[int]:
        activation = self._activation
        if not activation or self.bias is not None or not can_fuse(self.weight):
            return []

        def separate(x: Tensor, weight: Tensor) -> Tensor:
            return self._kernels.act_and_mul(usual(x, weight), activation)

        fused = partial(gated_matmul, activation=activation)
        sizes = reversed(padded_sizes(PART_ROWS))  # Smaller graphs reuse the larger ones' memory.
        return [n for n in sizes if n > _ENOUGH_ROWS and tuner.beats(fused, separate, n)]


def _narrow_rows(tuner: Tuner, x: Tensor, outputs: int) -> set[int]:
    usual = cublas.cublas_matmul
    if outputs <= _FEW_OUTPUTS:
        sizes = padded_sizes(PART_ROWS)[::-1]  # Smaller graphs reuse the larger ones' memory.
    else:
        slow = 2 * tuner.seconds(usual, _ENOUGH_ROWS)
        sizes = [n for n in padded_sizes(_FEW_ROWS) if tuner.seconds(usual, n) > slow]
    if not sizes:
        return set()
    probe = cancelling_probe(x, outputs)
    if not torch.equal(_narrow(*probe), usual(*probe)):
        return set()
    return {n for n in sizes if tuner.beats(_narrow, usual, n)}


@dataclass(frozen=True)
class DenseFormat:
    def build(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, invariant: bool
    ) -> DenseLinear:
        return DenseLinear(spec, weights, kernels, invariant)
