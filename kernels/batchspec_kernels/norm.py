"""Residual addition fused with RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.overlap import follow, overlapping


@triton.jit
def _add_rms_norm(
    residual_ptr,
    delta_ptr,
    weight_ptr,
    out_ptr,
    eps,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    lane = tl.arange(0, BLOCK)
    inside = lane < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + lane
    x = tl.load(residual_ptr + offsets, mask=inside, other=0.0)
    if delta_ptr is not None:
        delta = tl.load(delta_ptr + offsets, mask=inside, other=0.0)
        x = (x.to(tl.float32) + delta.to(tl.float32)).to(x.dtype)
        tl.store(residual_ptr + offsets, x, mask=inside)
    wide = x.to(tl.float32)
    weight = tl.load(weight_ptr + lane, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / SIZE + eps)
    tl.store(out_ptr + offsets, (wide * scale * weight).to(x.dtype), mask=inside)


def add_rms_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `delta` to `residual` [tokens, hidden] in place and return the normalised sum."""
    tokens, size = residual.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(size)
    warps = 8 if block > 2048 else 4
    _add_rms_norm[(tokens,)](
        residual, delta, weight, out, eps, size, block, num_warps=warps, **overlapping(out.device)
    )
    return out


def add_rms_norm_twin(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if delta is not None:
        residual += delta
    wide = residual.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * weight.float()).to(residual.dtype)
