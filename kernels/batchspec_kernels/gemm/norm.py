"""Residual addition fused with RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.gemm.fp8 import FP8, Quantized, quantize_rows_ref, store_quantized
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait


@triton.jit
def _add_rms_norm(
    residual_ptr,
    delta_ptr,
    weight_ptr,
    out_ptr,
    scales_ptr,
    eps,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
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
    out = (wide * scale * weight).to(x.dtype)
    if scales_ptr is None:
        tl.store(out_ptr + offsets, out, mask=inside)
    else:
        store_quantized(out, out_ptr + offsets, inside, scales_ptr + tl.program_id(0))


def _launch(
    residual: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor,
    scales: Tensor | None,
) -> None:
    tokens, size = residual.shape
    block = triton.next_power_of_2(size)
    _add_rms_norm[(tokens,)](
        *(residual, delta, weight, out, scales, eps, size, block),
        num_warps=8 if block > 2048 else 4,
        **pdl_kwargs(out.device),
    )


def add_rms_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `delta` to `residual` [tokens, hidden] in place and return the normalised sum."""
    _launch(residual, delta, weight, eps, out := torch.empty_like(residual), None)
    return out


def add_rms_norm_ref(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if delta is not None:
        residual += delta
    wide = residual.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * weight.float()).to(residual.dtype)


def quantize_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Quantized:
    """`quantize_rows` of `add_rms_norm`, in one launch."""
    out = (
        torch.empty_like(residual, dtype=FP8),
        residual.new_empty(len(residual), dtype=torch.float32),
    )
    _launch(residual, delta, weight, eps, *out)
    return out


def quantize_norm_ref(
    residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float
) -> Quantized:
    return quantize_rows_ref(add_rms_norm_ref(residual, delta, weight, eps))
