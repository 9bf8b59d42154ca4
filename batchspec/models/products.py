"""Matrix products whose bits, on a GPU, do not depend on how many rows share the batch.

cuBLASLt has that property once split-K is off, on the cards tried. No document promises it, so
each weight shape is probed, and a shape that fails gets a slower Triton kernel that has it by
construction. The probe ignores the engine's settings: every job on a card makes the same choice.

Without split-K, cuBLASLt is ten times too slow for some shapes at few rows, and it cannot apply an
MLP's gate. Triton kernels take over at the row counts where they are faster with the same bits.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from batchspec.device.graph_pool import GraphPool
from batchspec.device.padding import PART_ROWS, padded_sizes
from batchspec.models.scaled import ScaledProducts
from batchspec.models.tuning import Product, Tuner, by_shape, compared_parts
from batchspec.models.weights import Linear
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.dense import matmul, matmul_ref
from batchspec_kernels.gemm.fp8 import Quantized
from batchspec_kernels.gemm.gated import can_fuse, gated_matmul

log = logging.getLogger(__name__)

_PROBED_ROWS = padded_sizes(PART_ROWS)
_FEW_ROWS, _ENOUGH_ROWS = 128, 256


@contextmanager
def without_split_k() -> Iterator[None]:
    """Set PyTorch's process-wide cuBLAS switches, and restore them for the caller's own code."""
    switches = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]
    saved = {
        name: (getattr(switches, name), getattr(switches, f"{name}_split_k")) for name in names
    }
    library = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    for name in names:
        setattr(switches, name, (False, False))
    try:
        yield
    finally:
        for name, value in saved.items():
            setattr(switches, name, value)
        torch.backends.cuda.preferred_blas_library(library)


class Products:
    """Applies linear layers. Those that are invariant on a GPU are so at padded row counts."""

    def __init__(
        self,
        kernels: Kernels,
        invariant: Sequence[Linear] = (),
        gates: Sequence[Linear] = (),
        scaled: ScaledProducts | None = None,  # for the layers in FP8
    ) -> None:
        """On a GPU, probe and tune `invariant`; and `gates`, which are among them, for `gated`."""
        self._kernels, self._scaled = kernels, scaled
        self._usual: dict[torch.Size, Product] = {}
        # The shapes and row counts at which these kernels take over.
        self._narrow: set[tuple[torch.Size, int]] = set()
        self._fused: set[tuple[torch.Size, int]] = set()
        if invariant and (device := invariant[0].weight.device).type == "cuda":
            with torch.cuda.device(device):
                self._probe(invariant, gates, GraphPool(device))
        if slow := sorted(shape for shape, usual in self._usual.items() if usual is _triton):
            log.warning(
                "cuBLAS is not batch-invariant here for weights of shape %s; "
                "they use a slower Triton kernel that is",
                ", ".join(str(list(shape)) for shape in slow),
            )

    def __call__(self, x: Tensor | Quantized, layer: Linear) -> Tensor:
        if self._scaled and layer.scales is not None:
            return self._scaled(x, layer)
        assert isinstance(x, Tensor)
        shape = layer.weight.shape
        product = _narrow if (shape, len(x)) in self._narrow else self._usual.get(shape, linear)
        out = product(x, layer.weight)
        return out if layer.bias is None else out.add_(layer.bias)

    def mlp(self, x: Tensor | Quantized, gate_up: Linear, down: Linear) -> Tensor:
        if self._scaled and down.scales is not None:
            return self._scaled(self._kernels.quantize_rows(self(x, gate_up), gate=True), down)
        assert isinstance(x, Tensor)
        return self(self.gated(x, gate_up), down)

    def gated(self, x: Tensor, layer: Linear) -> Tensor:
        """silu(gate) * up, where the layer gives the two side by side."""
        if (layer.weight.shape, min(len(x), PART_ROWS)) in self._fused:
            return gated_matmul(x, layer.weight)
        return self._kernels.silu_mul(self(x, layer))

    def _probe(
        self, layers: Sequence[Linear], gates: Sequence[Linear], graph_pool: GraphPool
    ) -> None:
        fusable = {
            gate.weight.shape for gate in gates if gate.bias is None and can_fuse(gate.weight)
        }
        for shape, weights in by_shape(layers).items():
            generator = torch.Generator(weights[0].device).manual_seed(0)
            x = weights[0].new_empty(PART_ROWS, shape[1]).normal_(generator=generator)
            self._usual[shape] = _cublas if _cublas_is_invariant(x, weights[0]) else _triton
            tuner = Tuner(x, weights, graph_pool)
            if self._usual[shape] is _cublas:
                self._tune(shape, tuner)
            if shape in fusable:
                self._tune_gate(shape, tuner)

    def _tune(self, shape: torch.Size, tuner: Tuner) -> None:
        slow = 2 * tuner.seconds(_cublas, _ENOUGH_ROWS)
        for rows in (rows for rows in _PROBED_ROWS if rows <= _FEW_ROWS):
            if tuner.seconds(_cublas, rows) > slow and tuner.beats(_narrow, _cublas, rows):
                self._narrow.add((shape, rows))

    def _tune_gate(self, shape: torch.Size, tuner: Tuner) -> None:
        def separate(x: Tensor, weight: Tensor) -> Tensor:
            return self._kernels.silu_mul(self(x, Linear(weight)))

        for rows in reversed(_PROBED_ROWS):  # the smaller graphs reuse the larger ones' memory
            if rows > _ENOUGH_ROWS and tuner.beats(gated_matmul, separate, rows):
                self._fused.add((shape, rows))


def _cublas(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    with without_split_k():
        for start in range(0, len(x), PART_ROWS):
            matmul_ref(x[start : start + PART_ROWS], weight, out[start : start + PART_ROWS])
    return out


def _triton(x: Tensor, weight: Tensor, narrow: bool = False) -> Tensor:
    matmul(x, weight, out := x.new_empty(len(x), len(weight)), narrow)
    return out


_narrow = partial(_triton, narrow=True)


def _cublas_is_invariant(x: Tensor, weight: Tensor) -> bool:
    if weight.dtype == torch.float32:  # no switch turns split-K off, and TF32 is the caller's
        return False
    differs = torch.zeros((), dtype=torch.bool, device=weight.device)
    whole = _cublas(x, weight)
    for rows in _PROBED_ROWS:
        for part in compared_parts(x, weight, rows):
            moved = _cublas(x[part].roll(1, 0), weight)  # the same rows, in other places
            differs |= (moved[1:] != whole[part][:-1]).any()
    return not differs.item()
