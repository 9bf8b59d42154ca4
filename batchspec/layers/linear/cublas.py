"""cuBLAS matmuls whose bits in one row do not depend on how many rows share the batch.

cuBLASLt has that property once split-K is off, on the GPUs tried. No document promises it, so each
weight shape is probed. The probe ignores the engine's settings, so every job on one kind of GPU
gets the same answer.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from batchspec.device.padding import PART_ROWS, padded_sizes
from batchspec.layers.linear.autotune import cancelling_probe, compared_parts
from batchspec_kernels.gemm.dense import matmul_ref

_SWITCHES_LOCK = threading.Lock()  # Engines in other threads share the process's switches.


@contextmanager
def _without_split_k() -> Iterator[None]:
    """Sets PyTorch's process-wide cuBLAS switches, and restores them for the caller's own code."""
    switches = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]
    with _SWITCHES_LOCK:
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


def cublas_matmul(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    with _without_split_k():
        for start in range(0, len(x), PART_ROWS):
            matmul_ref(x[start : start + PART_ROWS], weight, out[start : start + PART_ROWS])
    return out


def is_batch_invariant(x: Tensor, weight: Tensor) -> bool:
    """Compares `cublas_matmul` of all of `x` with that of its parts, at every padded size."""
    if weight.dtype == torch.float32:  # No switch turns split-K off, and TF32 is the caller's.
        return False
    return _parts_agree(x, weight) and _parts_agree(*cancelling_probe(x, len(weight)))


def _parts_agree(x: Tensor, weight: Tensor) -> bool:
    differs = torch.zeros((), dtype=torch.bool, device=weight.device)
    whole = cublas_matmul(x, weight)
    for rows in padded_sizes(PART_ROWS):
        for part in compared_parts(x, weight, rows):
            moved = cublas_matmul(x[part].roll(1, 0), weight)  # the same rows, in other places
            differs |= (moved[1:] != whole[part][:-1]).any()
    return not differs.item()
