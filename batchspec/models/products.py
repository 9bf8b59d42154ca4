"""Matrix products whose bits, on a GPU, do not depend on how many rows share the batch.

cuBLASLt has that property once split-K is off, on the cards tried. No document promises it, so
each weight shape is probed, and a shape that fails gets a slower Triton kernel that has it by
construction. The probe ignores the engine's settings: every job on a card makes the same choice.

Without split-K, cuBLASLt is ten times too slow for some shapes at few rows. A narrow Triton kernel
takes those over, if it gives the same bits, so that timing cannot change a result.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from batchspec.models.weights import Linear
from batchspec_kernels.matmul import matmul, matmul_twin

log = logging.getLogger(__name__)

MAX_ROWS = 2048  # more are multiplied in slices, so that only probed row counts occur
_FEW_ROWS, _ENOUGH_ROWS = 128, 256


def padded_rows(rows: int) -> int:
    """The next row count that has been probed."""
    step = 32 if rows <= _FEW_ROWS else 64
    step = max(step, 2 ** (rows - 1).bit_length() // 16)  # above 512, eight sizes to an octave
    return max(1, -(-rows // step)) * step


_PROBED_ROWS = sorted({padded_rows(rows) for rows in range(1, MAX_ROWS + 1)})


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

    def __init__(self, invariant: Iterable[Linear] = ()) -> None:
        """Probe the shapes of the layers in `invariant`, if they are on a GPU."""
        weights = {layer.weight.shape: layer.weight for layer in invariant if layer.weight.is_cuda}
        self._invariant = bool(weights)
        self._triton_shapes: set[torch.Size] = set()
        self._narrow: set[tuple[torch.Size, int]] = set()
        for shape, weight in weights.items():
            with torch.cuda.device(weight.device), without_split_k():
                generator = torch.Generator(weight.device).manual_seed(0)
                x = weight.new_empty(MAX_ROWS, shape[1]).normal_(generator=generator)
                if _cublas_is_invariant(x, weight):
                    self._narrow |= {(shape, rows) for rows in _better_narrow(x, weight)}
                else:
                    self._triton_shapes.add(shape)
        if self._triton_shapes:
            log.warning(
                "cuBLAS is not batch-invariant here for weights of shape %s; "
                "they use a slower Triton kernel that is",
                ", ".join(str(list(shape)) for shape in sorted(self._triton_shapes)),
            )

    def __call__(self, x: Tensor, layer: Linear) -> Tensor:
        weight, out = layer.weight, x.new_empty(len(x), len(layer.weight))
        if (weight.shape, len(x)) in self._narrow:
            matmul(x, weight, out, narrow=True)
        elif weight.shape in self._triton_shapes:
            matmul(x, weight, out)
        elif self._invariant:
            with without_split_k():
                for start in range(0, len(x), MAX_ROWS):
                    matmul_twin(x[start : start + MAX_ROWS], weight, out[start : start + MAX_ROWS])
        else:
            matmul_twin(x, weight, out)
        return out if layer.bias is None else out.add_(layer.bias)


def _cublas_is_invariant(x: Tensor, weight: Tensor) -> bool:
    if weight.dtype == torch.float32:  # no switch turns split-K off, and TF32 is the caller's
        return False
    differs = torch.zeros((), dtype=torch.bool, device=weight.device)
    whole = x @ weight.T
    for rows in _PROBED_ROWS:
        part = x[-rows:].roll(1, 0) @ weight.T  # other rows, in other places
        differs |= (part[1:] != whole[-rows:-1]).any()
    return not differs.item()


def _better_narrow(x: Tensor, weight: Tensor) -> list[int]:
    """The row counts at which cuBLAS takes much longer than for more rows, and is matched."""
    out = x.new_empty(_ENOUGH_ROWS, len(weight))
    counts = [rows for rows in _PROBED_ROWS if rows <= _FEW_ROWS]
    *few, enough = _device_seconds(
        [partial(matmul_twin, x[:rows], weight, out[:rows]) for rows in (*counts, _ENOUGH_ROWS)]
    )

    def matched(rows: int) -> bool:
        matmul(x[:rows], weight, ours := torch.empty_like(out[:rows]), narrow=True)
        return torch.equal(ours, out[:rows])

    return [rows for rows, s in zip(counts, few, strict=True) if s > 2 * enough and matched(rows)]


def _device_seconds(calls: list[Callable[[], None]]) -> list[float]:
    """The least of three times for each call."""
    times = []
    for _ in range(3):
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        torch.cuda._sleep(2_000_000)  # about 1 ms, in which the host queues all the calls
        marks[0].record()
        for call, mark in zip(calls, marks[1:], strict=True):
            call()
            mark.record()
        marks[-1].synchronize()
        times.append([start.elapsed_time(end) / 1000 for start, end in pairwise(marks)])
    return [min(column) for column in zip(*times, strict=True)]
