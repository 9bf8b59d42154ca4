"""Copy the KV of an accepted tree path down to the slots that a chain would have used."""

import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.paging import PAGE_SIZE, slots_of


@triton.jit
def _offsets(pages_ptr, index, lane, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr):
    page = tl.load(pages_ptr + index // PAGE).to(tl.int64)
    return ((page * KV_HEADS + lane // DIM) * PAGE + index % PAGE) * DIM + lane % DIM


@triton.jit(do_not_specialize=["table_stride", "pages"])
def _compact_paths(
    cache_ptr,
    table_ptr,
    req_indices_ptr,
    drafts_at_ptr,
    paths_ptr,
    counts_ptr,
    table_stride,
    pages,
    PATH_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    request = tl.program_id(0)
    cache_ptr += tl.program_id(1).to(tl.int64) * pages * (KV_HEADS * PAGE * DIM)
    pages_ptr = table_ptr + tl.load(req_indices_ptr + request) * table_stride
    drafts_at = tl.load(drafts_at_ptr + request)
    lane = tl.arange(0, BLOCK)
    inside = lane < KV_HEADS * DIM
    # Sources and targets overlap (path 0, 2, 3), so one program copies a path in ascending order.
    for depth in range(tl.load(counts_ptr + request).to(tl.int32) - 1):
        draft = tl.load(paths_ptr + request * PATH_STRIDE + depth)
        if draft != depth:
            source = _offsets(pages_ptr, drafts_at + draft, lane, KV_HEADS, DIM, PAGE)
            target = _offsets(pages_ptr, drafts_at + depth, lane, KV_HEADS, DIM, PAGE)
            tl.store(cache_ptr + target, tl.load(cache_ptr + source, inside), inside)
            tl.debug_barrier()


def compact_paths(
    cache: Tensor,  # [layers, 2, pages, kv_heads, PAGE_SIZE, head_dim]
    page_table: Tensor,
    req_indices: Tensor,  # [requests]
    drafts_at: Tensor,  # [requests] index, within the request, of its first draft
    paths: Tensor,  # as `verify` returns them
    counts: Tensor,  # [requests] tokens emitted
) -> None:
    """Keys were rotated by depth, not by slot, so they move unchanged."""
    layers, _, pages, kv_heads, _, dim = cache.shape
    _compact_paths[(len(req_indices), 2 * layers)](
        *(cache, page_table, req_indices, drafts_at, paths, counts, page_table.stride(0), pages),
        *(paths.stride(0), kv_heads, dim, triton.next_power_of_2(kv_heads * dim), PAGE_SIZE),
    )


def compact_paths_ref(
    cache: Tensor,
    page_table: Tensor,
    req_indices: Tensor,
    drafts_at: Tensor,
    paths: Tensor,
    counts: Tensor,
) -> None:
    for request, count in enumerate(counts.tolist()):
        for depth in range(count - 1):
            source, target = (
                divmod(
                    int(slots_of(page_table, req_indices[request], drafts_at[request] + i)),
                    PAGE_SIZE,
                )
                for i in (paths[request, depth], depth)
            )
            cache[:, :, target[0], :, target[1]] = cache[:, :, source[0], :, source[1]]
