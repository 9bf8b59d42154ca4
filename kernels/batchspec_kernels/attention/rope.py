"""Rotary embedding, optional per-head RMSNorm, and the write into the paged KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.gemm.fp8 import FP8, LARGEST
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_LARGEST = tl.constexpr(LARGEST)


@triton.jit
def _pairs(HALF: tl.constexpr, TURNED: tl.constexpr, BLOCK: tl.constexpr):
    """Returns where the members of each pair lie in a head. The first TURNED pairs are rotated."""
    lane = tl.arange(0, BLOCK)
    if TURNED == HALF:
        first, second = lane, lane + HALF
    else:
        RUN: tl.constexpr = (TURNED | HALF) & -(TURNED | HALF)  # This many lanes stay adjacent.
        first = tl.where(lane < TURNED, lane, lane + TURNED)
        second = tl.where(lane < TURNED, lane + TURNED, lane + HALF)
        first = tl.max_contiguous(tl.multiple_of(first, RUN), RUN)
        second = tl.max_contiguous(tl.multiple_of(second, RUN), RUN)
    return first[None, :], second[None, :]


@triton.jit
def _rotate(heads_ptr, inside, pairs, cos, sin, norm_ptr, eps, HALF: tl.constexpr):
    first = tl.load(heads_ptr + pairs[0], mask=inside, other=0.0).to(tl.float32)
    second = tl.load(heads_ptr + pairs[1], mask=inside, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        squares = tl.sum(first * first + second * second, axis=1)
        scale, exists = tl.rsqrt(squares / (2 * HALF) + eps)[:, None], pairs[1] < 2 * HALF
        first *= scale * tl.load(norm_ptr + pairs[0], exists, 0.0).to(tl.float32)
        second *= scale * tl.load(norm_ptr + pairs[1], exists, 0.0).to(tl.float32)
    dtype = heads_ptr.dtype.element_ty
    return (first * cos - second * sin).to(dtype), (second * cos + first * sin).to(dtype)


@triton.jit
def _normalized_values(v_ptr, inside, pairs, eps, HALF: tl.constexpr):
    first = tl.load(v_ptr + pairs[0], inside, 0.0).to(tl.float32)
    second = tl.load(v_ptr + pairs[1], inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * HALF) + eps)[:, None]
    return (first * scale).to(v_ptr.dtype.element_ty), (second * scale).to(v_ptr.dtype.element_ty)


@triton.jit
def _store(keys_ptr, values_ptr, offsets, key, value, inside):
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    if keys_ptr.dtype.element_ty == tl.float8e4nv:
        key = tl.clamp(key.to(tl.float32), -_LARGEST, _LARGEST, tl.PropagateNan.ALL)
        value = tl.clamp(value.to(tl.float32), -_LARGEST, _LARGEST)
    tl.store(keys_ptr + offsets, tl.where(finite, key.to(tl.float32), float("nan")), mask=inside)
    tl.store(values_ptr + offsets, tl.where(finite, value.to(tl.float32), 0.0), mask=inside)


@triton.jit(do_not_specialize=["req_indices_ptr", "table_ptr", "table_stride"])
def _rope_and_store(
    qkv_ptr,
    positions_ptr,
    req_indices_ptr,
    kv_indices_ptr,
    cos_sin_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    table_stride,
    q_norm_ptr,
    k_norm_ptr,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    TURNED: tl.constexpr,
    PROPORTIONAL: tl.constexpr,
    Q_STEP: tl.constexpr,
    V_HEADS: tl.constexpr,
    V_NORM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    kv_index, req_index = tl.load(kv_indices_ptr + token), tl.load(req_indices_ptr + token)
    position = tl.load(positions_ptr + token)
    if kv_index >= 0:
        lane = tl.arange(0, HALF_BLOCK)[None, :]
        pairs = _pairs(HALF, HALF if PROPORTIONAL else TURNED, HALF_BLOCK)
        if KV_HEADS > 0:  # The page is loaded early, so that the queries' work hides the wait.
            page = tl.load(table_ptr + req_index * table_stride + kv_index // PAGE).to(tl.int64)
        if cos_sin_ptr is None:
            cos, sin = 1.0, 0.0
        else:
            angles_ptr = cos_sin_ptr + position * 2 * TURNED + lane
            cos = tl.load(angles_ptr, lane < TURNED, 1.0)
            sin = tl.load(angles_ptr + TURNED, lane < TURNED, 0.0)
        token_ptr = qkv_ptr + token * (Q_STEP * HEADS + KV_HEADS + V_HEADS) * 2 * HALF

        if HEADS > 0:
            head = tl.arange(0, HEADS_BLOCK)[:, None]
            q_inside = (head < HEADS) & (lane < HALF)
            q_ptr = token_ptr + Q_STEP * head * 2 * HALF
            q_first, q_second = _rotate(q_ptr, q_inside, pairs, cos, sin, q_norm_ptr, eps, HALF)
            tl.debug_barrier()  # Several threads hold a small head, and all must read it first.
            tl.store(q_ptr + pairs[0], q_first, mask=q_inside)
            tl.store(q_ptr + pairs[1], q_second, mask=q_inside)

        if KV_HEADS > 0:
            kv_head = tl.arange(0, KV_BLOCK)[:, None]
            inside = (kv_head < KV_HEADS) & (lane < HALF)
            k_ptr = token_ptr + (Q_STEP * HEADS + kv_head) * 2 * HALF
            v_ptr = k_ptr + V_HEADS * 2 * HALF
            keys = _rotate(k_ptr, inside, pairs, cos, sin, k_norm_ptr, eps, HALF)
            at = page * PAGE_STRIDE + (kv_head * PAGE + kv_index % PAGE) * 2 * HALF
            if V_NORM:
                normalized = _normalized_values(v_ptr, inside, pairs, eps, HALF)
            for i in tl.static_range(2):
                values = normalized[i] if V_NORM else tl.load(v_ptr + pairs[i], inside)
                _store(keys_ptr, values_ptr, at + pairs[i], keys[i], values, inside)


def rope_and_store(
    qkv: Tensor,  # [tokens, heads + 2 * kv_heads, head_dim]; heads may be 0
    positions: Tensor,  # [tokens]
    req_indices: Tensor,  # [tokens]
    kv_indices: Tensor,  # [tokens]; -1 marks padding, which is left alone
    cos_sin: Tensor | None,  # [context, rotated dims] in fp32: cosines, then sines
    cache: PagedKV | None,  # None if `qkv` holds queries alone. FP8 saturates.
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,  # Each query head is followed by its output gate, which is left alone.
    proportional: bool = False,  # Dim i pairs with i + head_dim / 2, however few pairs are rotated.
    v_norm: bool = False,  # Values get an RMSNorm without a weight.
    k_as_v: bool = False,  # `qkv` has no values, and the keys before their norm take their place.
    whole_heads: tuple[int, int] | None = None,  # query and KV heads, if `qkv` has one rank's share
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to the cache.

    Only a head's first dims are rotated if `cos_sin` is narrower than the head.

    A value that overflowed is stored as zero, under a NaN key. It then fails the queries that see
    it and no others: a hidden key is masked, but a hidden value is multiplied by zero.
    """
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.data.shape[2] if cache else 0
    stored = (*cache.data, cache.page_table, cache.page_table.stride(0)) if cache else (None,) * 4
    v_heads = 0 if k_as_v else kv_heads
    sizes = ((all_heads - kv_heads - v_heads) // (1 + gated), kv_heads, head_dim // 2)
    # Triton chooses the order of a norm's sum by the tile's shape, so each rank of a split model
    # takes the whole model's tile.
    tile = (*(whole_heads or sizes[:2]), head_dim // 2)
    _rope_and_store[(tokens,)](
        qkv,
        positions,
        req_indices,
        kv_indices,
        cos_sin,
        *stored,
        q_norm,
        k_norm,
        eps,
        *sizes,
        *map(triton.next_power_of_2, tile),
        TURNED=(head_dim if cos_sin is None else cos_sin.shape[1]) // 2,
        PROPORTIONAL=proportional,
        Q_STEP=1 + gated,
        V_HEADS=v_heads,
        V_NORM=v_norm,
        PAGE=PAGE_SIZE,
        PAGE_STRIDE=cache.data.stride(1) if cache else 0,
        num_warps=4 if head_dim <= 256 else 8,
        **pdl_kwargs(qkv.device),
    )


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, proportional: bool) -> Tensor:
    """Rotates as many pairs of each head, along the last dimension, as there are angles."""
    turned = cos.shape[-1]
    apart = x.shape[-1] // 2 if proportional else turned
    first, between, second, rest = x.tensor_split([turned, apart, apart + turned], dim=-1)
    return torch.cat([first * cos - second * sin, between, second * cos + first * sin, rest], -1)


def rope_and_store_ref(
    qkv: Tensor,
    positions: Tensor,
    req_indices: Tensor,
    kv_indices: Tensor,
    cos_sin: Tensor | None,
    cache: PagedKV | None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    proportional: bool = False,
    v_norm: bool = False,
    k_as_v: bool = False,
    whole_heads: tuple[int, int] | None = None,
) -> None:
    live = (kv_indices >= 0).nonzero()[:, 0]
    kv_heads = cache.data.shape[2] if cache else 0
    heads = qkv.shape[1] - kv_heads * (1 if k_as_v else 2)
    q, k, v = qkv[live].tensor_split([heads, heads + kv_heads], dim=1)

    def normalize(x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        x = x.float()
        if norm is not None:
            x = normalize(x) * norm.float()
        if cos_sin is not None:
            cos, sin = cos_sin[positions[live], None].chunk(2, dim=-1)
            x = rotate_pairs(x, cos, sin, proportional)
        return x.to(qkv.dtype)

    qkv[live, : heads : 1 + gated] = rotate(q[:, :: 1 + gated], q_norm)
    if cache:
        v = k if k_as_v else v
        v = normalize(v.float()).to(v.dtype) if v_norm else v
        page, offset = cache.locate(req_indices[live], kv_indices[live])
        stored = (rotate(k, k_norm).where(v.isfinite(), torch.nan), v.where(v.isfinite(), 0.0))
        for half, x in zip(cache.data, stored, strict=True):
            half[page, :, offset] = x.clamp(-LARGEST, LARGEST).to(FP8) if half.dtype == FP8 else x
