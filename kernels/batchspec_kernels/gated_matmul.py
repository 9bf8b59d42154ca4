"""An MLP's first product fused with its gate, so that the two halves never reach memory.

It is written for Hopper's tensor memory accelerator. It rounds where the separate kernels round.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchspec_kernels.activation import gated, silu_mul_twin
from batchspec_kernels.overlap import follow, is_hopper, overlapping

_DEPTH = 64


class Tiling(NamedTuple):
    rows: int
    columns: int  # of the output
    warps: int
    stages: int
    resident: int  # programs on a multiprocessor
    suits: range  # the row counts at which it is worth a try


TILINGS = (
    Tiling(64, 64, 4, 4, 2, range(1, 513)),
    Tiling(128, 64, 8, 5, 1, range(65, 1025)),
    Tiling(128, 128, 8, 4, 1, range(65, 2**31)),
)


@triton.jit(do_not_specialize=["rows", "outputs", "inputs"])
def _gated_matmul(
    x,
    weight,
    out,
    rows,
    outputs,
    inputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    bands = tl.cdiv(rows, ROWS)
    tiles = bands * tl.cdiv(outputs, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile % bands * ROWS, tile // bands * COLUMNS
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, inputs, DEPTH):
            both = weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(x.load([row, start]), both.T, total)
        gate, up = total.to(out.dtype).reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out.store([row, column], gated(gate, up))


def can_fuse(weight: Tensor) -> bool:
    aligned = len(weight) % 16 == 0 and weight.shape[1] % 8 == 0  # rows of whole 16 bytes
    return is_hopper(weight.device) and weight.element_size() == 2 and aligned


def gated_matmul(x: Tensor, weight: Tensor, tiling: Tiling) -> Tensor:
    """silu(x @ gate.T) * (x @ up.T), where `weight` [2 * outputs, inputs] is gate, then up."""
    rows, outputs, inputs = len(x), len(weight) // 2, weight.shape[1]
    out = x.new_empty(rows, outputs)
    units = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns)
    _gated_matmul[(min(tiles, units * tiling.resident),)](
        TensorDescriptor.from_tensor(x, [tiling.rows, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, tiling.columns, _DEPTH]),
        TensorDescriptor.from_tensor(out, [tiling.rows, tiling.columns]),
        *(rows, outputs, inputs, tiling.rows, tiling.columns, _DEPTH),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlapping(x.device),
    )
    return out


def gated_matmul_twin(x: Tensor, weight: Tensor, tiling: Tiling) -> Tensor:
    return silu_mul_twin(x @ weight.T)
