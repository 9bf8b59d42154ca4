"""Residual addition fused with RMSNorm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.gemm.fp8 import FP8, Quantized, quantize_rows_ref, store_quantized
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor  # [size], in any floating dtype
    eps: float


@triton.jit
def _normalize(x, weight_ptr, lane, eps, SIZE: tl.constexpr):
    wide = x.to(tl.float32)
    weight = tl.load(weight_ptr + lane, mask=lane < SIZE, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / SIZE + eps)
    return (wide * scale * weight).to(x.dtype)


@triton.jit
def _add_rms_norm(
    residual_ptr,
    delta_ptr,
    out_ptr,
    scales_ptr,
    weight_ptr,
    eps,
    delta_weight_ptr,
    delta_eps,
    sum_scale_ptr,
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
        if delta_weight_ptr is not None:
            delta = _normalize(delta, delta_weight_ptr, lane, delta_eps, SIZE)
        x = (x.to(tl.float32) + delta.to(tl.float32)).to(x.dtype)
        if sum_scale_ptr is not None:
            x = (x.to(tl.float32) * tl.load(sum_scale_ptr).to(tl.float32)).to(x.dtype)
        tl.store(residual_ptr + offsets, x, mask=inside)
    out = _normalize(x, weight_ptr, lane, eps, SIZE)
    if scales_ptr is None:
        tl.store(out_ptr + offsets, out, mask=inside)
    else:
        store_quantized(out, out_ptr + offsets, inside, scales_ptr + tl.program_id(0))


def _launch(
    residual: Tensor,
    norm: RMSNorm,
    delta: Tensor | None,
    delta_norm: RMSNorm | None,
    sum_scale: Tensor | None,
    out: Tensor,
    scales: Tensor | None,
) -> None:
    tokens, size = residual.shape
    block = triton.next_power_of_2(size)
    _add_rms_norm[(tokens,)](
        residual,
        delta,
        out,
        scales,
        norm.weight,
        norm.eps,
        delta_norm.weight if delta_norm else None,
        delta_norm.eps if delta_norm else None,
        sum_scale,
        SIZE=size,
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
        **pdl_kwargs(out.device),
    )


def add_rms_norm(
    residual: Tensor,
    norm: RMSNorm,
    delta: Tensor | None = None,
    delta_norm: RMSNorm | None = None,
    sum_scale: Tensor | None = None,
) -> Tensor:
    """Adds `delta` to `residual` [tokens, hidden] in place, and returns the normalized sum.

    With `delta_norm`, the delta is normalized before it is added, as in Gemma. With a delta and
    `sum_scale` [1], the sum is multiplied by that before it is stored.
    """
    _launch(residual, norm, delta, delta_norm, sum_scale, out := torch.empty_like(residual), None)
    return out


def add_rms_norm_ref(
    residual: Tensor,
    norm: RMSNorm,
    delta: Tensor | None = None,
    delta_norm: RMSNorm | None = None,
    sum_scale: Tensor | None = None,
) -> Tensor:
    if delta is not None:
        residual += add_rms_norm_ref(delta, delta_norm) if delta_norm else delta
        if sum_scale is not None:
            residual *= sum_scale
    wide = residual.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return (wide * scale * norm.weight.float()).to(residual.dtype)


def quantize_norm(
    residual: Tensor,
    norm: RMSNorm,
    delta: Tensor | None = None,
    delta_norm: RMSNorm | None = None,
    sum_scale: Tensor | None = None,
) -> Quantized:
    """Returns `quantize_rows` of `add_rms_norm`, from one launch."""
    values = torch.empty_like(residual, dtype=FP8)
    scales = residual.new_empty(len(residual), dtype=torch.float32)
    _launch(residual, norm, delta, delta_norm, sum_scale, values, scales)
    return values, scales


def quantize_norm_ref(
    residual: Tensor,
    norm: RMSNorm,
    delta: Tensor | None = None,
    delta_norm: RMSNorm | None = None,
    sum_scale: Tensor | None = None,
) -> Quantized:
    return quantize_rows_ref(add_rms_norm_ref(residual, norm, delta, delta_norm, sum_scale))
