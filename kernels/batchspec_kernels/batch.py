"""Lays out a step's flat batch from the requests' states, and advances those after the step.

These touch a few values a token. They are kernels because a hundred small operations would take
a twentieth of a short step.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata, owners

_REQUESTS, _TOKENS = 1024, 128  # handled at once


@dataclass(frozen=True)
class Nodes:
    """The tokens after which the target samples: each request's root, then its drafts."""

    counts: Tensor  # [requests] 0 until a request's prompt is complete
    starts: Tensor  # [requests] the root's index among the nodes
    roots: Tensor  # [requests] the root's index in the flat batch
    # The rest are [most nodes]. Past the step's nodes, they keep earlier, valid values.
    batch_indices: Tensor  # index in the flat batch
    req_indices: Tensor
    positions: Tensor  # of the token to be drawn


@triton.jit(do_not_specialize=["requests"])
def _place_segments(
    req_indices_ptr,
    chunks_ptr,
    drafts_ptr,
    lengths_ptr,
    limits_ptr,
    num_cached_ptr,
    query_starts_ptr,
    counts_ptr,
    context_lens_ptr,
    draft_offsets_ptr,
    node_counts_ptr,
    node_starts_ptr,
    roots_ptr,
    requests,
    BLOCK: tl.constexpr,
):
    tokens_before = tl.zeros((), tl.int64)
    nodes_before = tl.zeros((), tl.int64)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        exists = request < requests
        req_index = tl.load(req_indices_ptr + request, exists, 0)
        length, cached = tl.load(lengths_ptr + req_index), tl.load(num_cached_ptr + req_index)
        chunk = tl.load(chunks_ptr + request, exists, 0)
        uncached = tl.where(length < tl.load(limits_ptr + req_index), chunk, 0)
        count = uncached
        if drafts_ptr is not None:
            count += tl.load(drafts_ptr + request, exists, 0)
        nodes = tl.where((cached + uncached == length) & (uncached > 0), count - uncached + 1, 0)
        start = tokens_before + tl.cumsum(count, 0) - count
        tl.store(query_starts_ptr + request, start, exists)
        tl.store(counts_ptr + request, count, exists)
        tl.store(context_lens_ptr + request, cached, exists)
        tl.store(draft_offsets_ptr + request, uncached, exists)
        tl.store(node_counts_ptr + request, nodes, exists)
        tl.store(node_starts_ptr + request, nodes_before + tl.cumsum(nodes, 0) - nodes, exists)
        tl.store(roots_ptr + request, start + uncached - 1, exists)
        tokens_before += tl.sum(count)
        nodes_before += tl.sum(nodes)


def place_segments(
    metadata: AttentionMetadata,  # `req_indices` is read; the other per-request tensors are written
    nodes: Nodes,  # likewise
    chunks: Tensor,  # [requests] uncached tokens that the host planned
    drafts: Tensor | None,  # [requests]
    lengths: Tensor,  # This and the next two are [max_requests].
    limits: Tensor,
    cached: Tensor,
) -> None:
    """A request that has just reached its limit gets no tokens."""
    _place_segments[(1,)](
        metadata.req_indices,
        chunks,
        drafts,
        lengths,
        limits,
        cached,
        metadata.query_starts,
        metadata.query_lens,
        metadata.context_lens,
        metadata.draft_offsets,
        nodes.counts,
        nodes.starts,
        nodes.roots,
        len(chunks),
        _REQUESTS,
        num_warps=8,
    )


def place_segments_ref(
    metadata: AttentionMetadata,
    nodes: Nodes,
    chunks: Tensor,
    drafts: Tensor | None,
    lengths: Tensor,
    limits: Tensor,
    cached: Tensor,
) -> None:
    req_indices = metadata.req_indices
    drafts = torch.zeros_like(chunks) if drafts is None else drafts
    uncached = metadata.draft_offsets.copy_(chunks * (lengths < limits)[req_indices])
    counts = metadata.query_lens.copy_(uncached + drafts)
    metadata.context_lens.copy_(cached[req_indices])
    metadata.query_starts.copy_(counts.cumsum(0) - counts)
    nodes.counts.copy_(
        (1 + drafts) * ((cached[req_indices] + uncached == lengths[req_indices]) & (uncached > 0))
    )
    nodes.starts.copy_(nodes.counts.cumsum(0) - nodes.counts)
    nodes.roots.copy_(metadata.query_starts + uncached - 1)


@triton.jit(do_not_specialize=["requests", "size", "history_stride"])
def _fill_batch(
    req_indices_ptr,
    query_starts_ptr,
    counts_ptr,
    context_lens_ptr,
    draft_offsets_ptr,
    node_counts_ptr,
    node_starts_ptr,
    history_ptr,
    drafts_ptr,
    tokens_ptr,
    positions_ptr,
    token_req_indices_ptr,
    kv_indices_ptr,
    ancestors_ptr,
    node_places_ptr,
    node_req_indices_ptr,
    node_positions_ptr,
    requests,
    size,
    history_stride,
    COLUMNS: tl.constexpr,
    HALVINGS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # A binary search finds the last request that starts at or before each place.
    request = tl.zeros((BLOCK,), tl.int32)
    for halving in tl.static_range(HALVINGS):
        later = request + (1 << (HALVINGS - 1 - halving))
        request = tl.where(
            tl.load(query_starts_ptr + later, later < requests, 2**31 - 1) <= place, later, request
        )
    offset = place - tl.load(query_starts_ptr + request)
    used = (offset < tl.load(counts_ptr + request)) & (place < size)
    req_index = tl.load(req_indices_ptr + request)
    index = tl.where(used, tl.load(context_lens_ptr + request) + offset, 0)
    draft = offset - tl.load(draft_offsets_ptr + request)
    token = tl.load(history_ptr + req_index * history_stride + index, used, 0).to(tl.int64)
    position, ancestors = index, tl.zeros((BLOCK,), tl.int64)
    if drafts_ptr is not None:
        is_draft, at = used & (draft >= 0), drafts_ptr + request * COLUMNS + draft
        token = tl.where(is_draft, tl.load(at, is_draft, 0), token)
        position += tl.where(is_draft, tl.load(at + requests * COLUMNS, is_draft, 0) - 1 - draft, 0)
        ancestors = tl.load(at + 2 * requests * COLUMNS, is_draft, 0)
    tl.store(tokens_ptr + place, token, place < size)
    tl.store(positions_ptr + place, position, place < size)
    tl.store(token_req_indices_ptr + place, req_index, place < size)
    tl.store(kv_indices_ptr + place, tl.where(used, index, -1), place < size)
    tl.store(ancestors_ptr + place, ancestors, place < size)

    is_node = used & (draft >= -1) & (tl.load(node_counts_ptr + request) > 0)
    node = tl.load(node_starts_ptr + request) + draft + 1
    tl.store(node_places_ptr + node, place, is_node)
    tl.store(node_req_indices_ptr + node, req_index, is_node)
    tl.store(node_positions_ptr + node, position + 1, is_node)


def fill_batch(
    metadata: AttentionMetadata,  # as `place_segments` left them; `ancestors` is written
    nodes: Nodes,  # the per-node tensors are written
    history: Tensor,  # [max_requests, context] int32 tokens
    drafts: Tensor | None,  # [3, requests, columns]: tokens, depths from 1, ancestor masks
    tokens: Tensor,  # This and the next three are [tokens], and are written.
    positions: Tensor,
    req_indices: Tensor,
    kv_indices: Tensor,
) -> None:
    """Padding gets token 0 at position 0, and KV index -1."""
    requests = len(metadata.req_indices)
    _fill_batch[(triton.cdiv(len(tokens), _TOKENS),)](
        metadata.req_indices,
        metadata.query_starts,
        metadata.query_lens,
        metadata.context_lens,
        metadata.draft_offsets,
        nodes.counts,
        nodes.starts,
        history,
        drafts,
        tokens,
        positions,
        req_indices,
        kv_indices,
        metadata.ancestors,
        nodes.batch_indices,
        nodes.req_indices,
        nodes.positions,
        requests,
        len(tokens),
        history.stride(0),
        0 if drafts is None else drafts.shape[2],
        (requests - 1).bit_length(),
        _TOKENS,
    )


def fill_batch_ref(
    metadata: AttentionMetadata,
    nodes: Nodes,
    history: Tensor,
    drafts: Tensor | None,
    tokens: Tensor,
    positions: Tensor,
    req_indices: Tensor,
    kv_indices: Tensor,
) -> None:
    request, offset, used = owners(metadata.query_lens, len(tokens))
    req_index = req_indices.copy_(metadata.req_indices[request])
    index = (metadata.context_lens[request] + offset) * used
    draft = offset - metadata.draft_offsets[request]
    kv_indices.copy_(index.masked_fill(~used, -1))
    tokens.copy_(history[req_index, index] * used)
    positions.copy_(index)
    metadata.ancestors.zero_()
    if drafts is not None:
        is_draft = used & (draft >= 0)
        drafted, depths, masks = drafts[:, request, draft.clamp(min=0)]
        tokens.copy_(drafted.where(is_draft, tokens))
        positions.add_((depths - 1 - draft) * is_draft)
        metadata.ancestors.copy_(masks * is_draft)
    places = (used & (draft >= -1) & (nodes.counts[request] > 0)).nonzero()[:, 0]
    nodes.batch_indices[: len(places)] = places
    nodes.req_indices[: len(places)] = req_index[places]
    nodes.positions[: len(places)] = positions[places] + 1


@triton.jit(do_not_specialize=["history_stride"])
def _advance_requests(
    req_indices_ptr,
    context_lens_ptr,
    draft_offsets_ptr,
    emitted_ptr,
    counts_ptr,
    history_ptr,
    lengths_ptr,
    num_cached_ptr,
    history_stride,
    STRIDE: tl.constexpr,
):
    request, column = tl.program_id(0), tl.arange(0, 64)
    uncached = tl.load(draft_offsets_ptr + request)
    if uncached > 0:
        req_index, count = tl.load(req_indices_ptr + request), tl.load(counts_ptr + request)
        length = tl.load(lengths_ptr + req_index)
        emitted = tl.maximum(tl.load(emitted_ptr + request * STRIDE + column, column < count, 0), 0)
        tl.store(
            history_ptr + req_index * history_stride + length + column, emitted, column < count
        )
        tl.debug_barrier()  # Every thread has read the length by now.
        tl.store(lengths_ptr + req_index, length + count)
        kept = uncached + tl.maximum(count - 1, 0)
        tl.store(num_cached_ptr + req_index, tl.load(context_lens_ptr + request) + kept)


def advance_requests(
    metadata: AttentionMetadata,
    emitted: Tensor,  # [requests, at most 64]; requests may be strided. A -1 is stored as 0.
    counts: Tensor,  # [requests] of `emitted`
    history: Tensor,  # This and the next two are the requests' states, and are updated.
    lengths: Tensor,
    cached: Tensor,
) -> None:
    """Rejected drafts' slots are simply written again."""
    _advance_requests[(len(counts),)](
        metadata.req_indices,
        metadata.context_lens,
        metadata.draft_offsets,
        emitted,
        counts,
        history,
        lengths,
        cached,
        history.stride(0),
        emitted.stride(0),
        num_warps=1,
    )


def advance_requests_ref(
    metadata: AttentionMetadata,
    emitted: Tensor,
    counts: Tensor,
    history: Tensor,
    lengths: Tensor,
    cached: Tensor,
) -> None:
    req_indices, before = metadata.req_indices, lengths[metadata.req_indices]
    kept = torch.arange(emitted.shape[1], device=req_indices.device) < counts[:, None]
    request, column = kept.nonzero().T
    history[req_indices[request], before[request] + column] = emitted[kept].clamp(min=0).int()
    lengths[req_indices] = before + counts
    cached[req_indices] = metadata.context_lens + metadata.draft_offsets + (counts - 1).clamp(min=0)
