"""Attention's list of work, made once for all layers of a model.

A segment is cut into tiles, whose rows are (token, query head) pairs of one KV head. Short tiles
read KV faster, so a segment that fits one gets it; the others get tall tiles. A tile that would
outlast the rest of the batch is also cut along its keys, into pieces that run side by side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.device import is_hopper

SHORT_ROWS, TALL_ROWS = 16, 64
KV_SPLIT_SIZE = 1024  # a change alters the last bits of every longer context
PARTIAL_TOKENS = 8192  # room for the pieces' results; segments beyond it stay whole
FIELDS = 8
_SHARES = 250  # a tile is cut if it reads more than one in this many of the batch's keys
_BLOCK, _PROGRAMS = 1024, 32


@dataclass(frozen=True)
class AttentionPlan:
    # int32 [2, entries, FIELDS + kv_heads], the short ones and the tall ones. An entry has its
    # request's row; its first token in the batch, token count and first token's index in the
    # request; the index of the first draft; its piece, the tile's pieces and their place in
    # `partials`; and for each KV head, a count of the finished pieces.
    entries: Tensor
    counts: Tensor  # int32 [2] entries of each height
    partials: Tensor  # fp32 [tokens, heads, head_dim + 4]: sums, then their peak and weight
    heights: tuple[int, ...]  # that can have entries


@triton.jit
def _measure(counts_ptr, cached_ptr, request, requests, SHORT: tl.constexpr, TALL: tl.constexpr):
    count = tl.load(counts_ptr + request, request < requests, 0).to(tl.int32)
    cached = tl.load(cached_ptr + request, request < requests, 0).to(tl.int32)
    return count, cached, (count + TALL - 1) // TALL, count > SHORT


_TENSORS = ["req_indices_ptr", "starts_ptr", "counts_ptr", "cached_ptr", "uncached_ptr"]


@triton.jit(do_not_specialize=[*_TENSORS, "requests", "size", "room"])
def _plan_attention(
    req_indices_ptr,
    starts_ptr,
    counts_ptr,
    cached_ptr,
    uncached_ptr,
    entries_ptr,
    totals_ptr,
    requests,
    size,
    room,
    SHORT: tl.constexpr,  # tokens in a tile
    TALL: tl.constexpr,
    KV_HEADS: tl.constexpr,
    FIELDS: tl.constexpr,
    PIECE: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # Each program finds every request's first entry, and writes its own share of the others.
    keys = tl.zeros((), tl.int64)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        count, cached, tiles, _ = _measure(counts_ptr, cached_ptr, request, requests, SHORT, TALL)
        keys += tl.sum(tiles.to(tl.int64) * (cached + count))
    shorts, talls, partials = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        count, cached, tiles, tall = _measure(
            counts_ptr, cached_ptr, request, requests, SHORT, TALL
        )
        req_index = tl.load(req_indices_ptr + request, request < requests, 0)
        start = tl.load(starts_ptr + request, request < requests, 0)
        drafts_at = cached + tl.load(uncached_ptr + request, request < requests, 0)
        pieces = tl.maximum((cached + count + PIECE - 1) // PIECE, 1)
        slow = (pieces > 1) & (cached + count > keys * KV_HEADS // SHARES)
        needed = tl.where(slow & (pieces * count <= room), pieces * count, 0)
        partial = partials + tl.cumsum(needed, 0) - needed
        pieces = tl.where((needed > 0) & (partial + needed <= room), pieces, 1)
        entries = tiles * pieces
        short_entries, tall_entries = tl.where(tall, 0, entries), tl.where(tall, entries, 0)
        end = tl.where(
            tall, size + talls + tl.cumsum(tall_entries, 0), shorts + tl.cumsum(short_entries, 0)
        )
        for entry in range(tl.program_id(0), tl.max(entries), tl.num_programs(0)):
            # A segment's last tile reads the most keys, so it goes first.
            at, exists = entries_ptr + (end - 1 - entry) * (FIELDS + KV_HEADS), entry < entries
            offset = entry // pieces * TALL
            tl.store(at, req_index, exists)
            tl.store(at + 1, start + offset, exists)
            tl.store(at + 2, tl.minimum(count - offset, TALL), exists)
            tl.store(at + 3, cached + offset, exists)
            tl.store(at + 4, drafts_at, exists)
            tl.store(at + 5, pieces - 1 - entry % pieces, exists)
            tl.store(at + 6, pieces, exists)
            tl.store(at + 7, partial + offset * pieces, exists)
            for kv_head in range(KV_HEADS):
                tl.store(at + FIELDS + kv_head, 0, exists & (pieces > 1))
        shorts += tl.sum(short_entries)
        talls += tl.sum(tall_entries)
        partials += tl.sum(needed)
    tl.store(totals_ptr, shorts)
    tl.store(totals_ptr + 1, talls)


def plan_attention(
    metadata: AttentionMetadata, heads: int, kv_heads: int, head_dim: int
) -> AttentionPlan:
    req_indices, tokens, group = metadata.req_indices, len(metadata.ancestors), heads // kv_heads
    # Hopper is the only GPU on which short tiles are known to give the bits of tall ones.
    short = SHORT_ROWS // group if not req_indices.is_cuda or is_hopper(req_indices.device) else 0
    heights = (TALL_ROWS, SHORT_ROWS)[metadata.decode_only :] if short else (TALL_ROWS,)
    most_pieces = triton.cdiv(metadata.page_table.shape[1] * PAGE_SIZE, KV_SPLIT_SIZE)
    room = min(PARTIAL_TOKENS, tokens * most_pieces)
    tiles = AttentionPlan(
        entries=req_indices.new_empty(2, tokens + room, FIELDS + kv_heads, dtype=torch.int32),
        counts=req_indices.new_empty(2, dtype=torch.int32),
        partials=req_indices.new_empty(room, heads, head_dim + 4, dtype=torch.float32),
        heights=heights,
    )
    _plan_attention[(_PROGRAMS,)](
        *(
            req_indices,
            metadata.query_starts,
            metadata.query_lens,
            metadata.context_lens,
            metadata.draft_offsets,
        ),
        *(tiles.entries, tiles.counts, len(req_indices), tokens + room, room),
        *(short, TALL_ROWS // group, kv_heads, FIELDS, KV_SPLIT_SIZE, _SHARES, _BLOCK),
        num_warps=8,
    )
    return tiles


def plan_attention_ref(
    metadata: AttentionMetadata, heads: int, kv_heads: int, head_dim: int
) -> AttentionPlan:
    """Attention's twin takes segments whole."""
    nothing = metadata.req_indices[:0]
    return AttentionPlan(nothing, nothing, nothing, heights=())
