"""A matmul whose bits in one row do not depend on the other rows.

It serves where the GPU's cuBLAS gives no such guarantee, or gives it only very slowly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x_ptr,
    weight_ptr,
    out_ptr,
    rows,
    outputs,
    inputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)
        x = tl.load(x_ptr + row * inputs + k[None, :], (row < rows) & (k < inputs)[None, :], 0.0)
        inside = (column < outputs) & (k < inputs)[:, None]
        w = tl.load(weight_ptr + column * inputs + k[:, None], inside, 0.0)
        acc = tl.dot(x, w, acc, input_precision="ieee")
    out = acc.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * outputs + column, out, mask=(row < rows) & (column < outputs))


def matmul(x: Tensor, weight: Tensor, out: Tensor, narrow: bool = False) -> None:
    """out [rows, n] = x [rows, k] @ weight [n, k].T

    `narrow` tiles keep the whole GPU reading when there are few rows and few outputs.
    """
    rows, (outputs, inputs) = len(x), weight.shape
    tile, stages = ((16, 32, 256), 4) if narrow else ((64, 128, 32), 3)
    grid = (triton.cdiv(rows, tile[0]), triton.cdiv(outputs, tile[1]))
    _matmul[grid](
        x, weight, out, rows, outputs, inputs, *tile, num_stages=stages, **pdl_kwargs(x.device)
    )


def matmul_ref(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.T, out=out)
