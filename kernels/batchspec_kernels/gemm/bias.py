"""Adds a linear layer's bias. PyTorch's kernel for a broadcast moves one value at a time."""

import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_BLOCK = 1024


@triton.jit
def _add_bias(x_ptr, bias_ptr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    lane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptrs, inside = x_ptr + tl.program_id(0).to(tl.int64) * SIZE + lane, lane < SIZE
    total = tl.load(x_ptrs, inside).to(tl.float32) + tl.load(bias_ptr + lane, inside).to(tl.float32)
    tl.store(x_ptrs, total.to(x_ptr.dtype.element_ty), inside)


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Adds `bias` [size] to each row of a contiguous `x` [..., size], in place."""
    tokens, size = x.view(-1, len(bias)).shape
    _add_bias[(tokens, triton.cdiv(size, _BLOCK))](x, bias, size, _BLOCK, **pdl_kwargs(x.device))
    return x


def add_bias_ref(x: Tensor, bias: Tensor) -> Tensor:
    return x.add_(bias)
