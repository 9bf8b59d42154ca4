"""Copies the KV of an accepted tree path down to the slots that a chain would have used."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV


@triton.jit
def _offsets(pages_ptr, index, lane, STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr):
    page = tl.load(pages_ptr + index // PAGE).to(tl.int64)
    return page * STRIDE + (lane // DIM * PAGE + index % PAGE) * DIM + lane % DIM


@triton.jit(do_not_specialize=["table_ptr", "table_stride"])
def _compact_paths(
    keys_ptr,
    values_ptr,
    table_ptr,
    req_indices_ptr,
    drafts_at_ptr,
    paths_ptr,
    counts_ptr,
    table_stride,
    PATH_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    request = tl.program_id(0)
    pages_ptr = table_ptr + tl.load(req_indices_ptr + request) * table_stride
    drafts_at = tl.load(drafts_at_ptr + request)
    lane = tl.arange(0, BLOCK)
    inside = lane < KV_HEADS * DIM
    # Sources and targets overlap (path 0, 2, 3), so one program copies a path in ascending order.
    for depth in range(tl.load(counts_ptr + request).to(tl.int32) - 1):
        draft = tl.load(paths_ptr + request * PATH_STRIDE + depth)
        if draft != depth:
            source = _offsets(pages_ptr, drafts_at + draft, lane, PAGE_STRIDE, DIM, PAGE)
            target = _offsets(pages_ptr, drafts_at + depth, lane, PAGE_STRIDE, DIM, PAGE)
            tl.store(keys_ptr + target, tl.load(keys_ptr + source, inside), inside)
            tl.store(values_ptr + target, tl.load(values_ptr + source, inside), inside)
            tl.debug_barrier()


def compact_paths(
    cache: PagedKV,
    req_indices: Tensor,  # [requests]
    drafts_at: Tensor,  # [requests] the KV index of the first draft
    paths: Tensor,  # as `verify` returns them
    counts: Tensor,  # [requests] tokens emitted
) -> None:
    """Keys were rotated by their depth and not by their slot, so they move unchanged."""
    _, _, kv_heads, _, dim = cache.data.shape
    _compact_paths[(len(req_indices),)](
        *cache.data,
        cache.page_table,
        req_indices,
        drafts_at,
        paths,
        counts,
        cache.page_table.stride(0),
        PATH_STRIDE=paths.stride(0),
        PAGE_STRIDE=cache.data.stride(1),
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK=triton.next_power_of_2(kv_heads * dim),
        PAGE=PAGE_SIZE,
    )


def compact_paths_ref(
    cache: PagedKV, req_indices: Tensor, drafts_at: Tensor, paths: Tensor, counts: Tensor
) -> None:
    accepted = torch.arange(paths.shape[1], device=paths.device) < counts[:, None] - 1
    request, depth = accepted.nonzero().T
    source, target = (
        cache.locate(req_indices[request], drafts_at[request] + draft)
        for draft in (paths[request, depth], depth)
    )
    cache.data[:, target[0], :, target[1]] = cache.data[:, source[0], :, source[1]]
