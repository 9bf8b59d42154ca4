"""Matrix products whose bits, on a GPU, do not depend on how many rows share the batch.

cuBLASLt has that property once split-K is off, on the cards tried. No document promises it, so
each weight shape is probed, and a shape that fails gets a slower Triton kernel that has it by
construction. The probe ignores the engine's settings: every job on a card makes the same choice.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from batchspec.models.weights import Linear
from batchspec_kernels.matmul import matmul, matmul_twin

log = logging.getLogger(__name__)

MAX_ROWS = 2048  # more are multiplied in slices, so that only probed row counts occur


def padded_rows(rows: int) -> int:
    """The next row count that has been probed. Below 64, cuBLASLt without split-K is slow."""
    step = max(64, 2 ** (rows - 1).bit_length() // 16)  # above 512, eight sizes to an octave
    return max(1, -(-rows // step)) * step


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
    """Applies linear layers. On a GPU, call it under `without_split_k` with padded row counts."""

    def __init__(self, invariant: Iterable[Linear] = ()) -> None:
        """Probe the shapes of the layers in `invariant`, if they are on a GPU."""
        weights = {layer.weight.shape: layer.weight for layer in invariant if layer.weight.is_cuda}
        self._triton_shapes = {shape for shape, w in weights.items() if not _cublas_is_invariant(w)}
        if self._triton_shapes:
            log.warning(
                "cuBLAS is not batch-invariant here for weights of shape %s; "
                "they use a slower Triton kernel that is",
                ", ".join(str(list(shape)) for shape in sorted(self._triton_shapes)),
            )

    def __call__(self, x: Tensor, layer: Linear) -> Tensor:
        multiply = matmul if layer.weight.shape in self._triton_shapes else matmul_twin
        out = x.new_empty(len(x), len(layer.weight))
        for start in range(0, len(x), MAX_ROWS):
            multiply(x[start : start + MAX_ROWS], layer.weight, out[start : start + MAX_ROWS])
        return out if layer.bias is None else out.add_(layer.bias)


def _cublas_is_invariant(weight: Tensor) -> bool:
    if (
        weight.dtype == torch.float32
    ):  # no switch turns split-K off, and TF32 is the caller's choice
        return False
    generator = torch.Generator(weight.device).manual_seed(0)
    x = weight.new_empty(MAX_ROWS, weight.shape[1]).normal_(generator=generator)
    differs = torch.zeros((), dtype=torch.bool, device=weight.device)
    with without_split_k():
        whole = x @ weight.T
        for rows in {padded_rows(rows) for rows in range(1, MAX_ROWS + 1)}:
            part = x[-rows:].roll(1, 0) @ weight.T  # other rows, in other places
            differs |= (part[1:] != whole[-rows:-1]).any()
    return not differs.item()
