"""A matrix product whose bits in one row do not depend on the other rows.

It serves the shapes for which the card's cuBLAS gives no such guarantee.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _DEPTH = 64, 128, 32


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x_ptr,
    weight_ptr,
    out_ptr,
    rows,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        x = tl.load(x_ptr + row * K + k[None, :], (row < rows) & (k[None, :] < K), 0.0)
        w = tl.load(weight_ptr + column * K + k[:, None], (column < N) & (k[:, None] < K), 0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    out = total.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * N + column, out, mask=(row < rows) & (column < N))


def matmul(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """out [rows, n] = x [rows, k] @ weight [n, k].T"""
    rows, (n, k) = len(x), weight.shape
    grid = (triton.cdiv(rows, _ROWS), triton.cdiv(n, _COLUMNS))
    _matmul[grid](x, weight, out, rows, n, k, _ROWS, _COLUMNS, _DEPTH)


def matmul_twin(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.T, out=out)
