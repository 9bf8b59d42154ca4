"""Paged attention in plain PyTorch."""

import torch
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.attention.plan import AttentionPlan

_REF_KEYS = 2**13  # The reference handles requests with this many keys at once, padding included.


def paged_attention_ref(
    q: Tensor,
    cache: PagedKV,
    metadata: AttentionMetadata,
    plan: AttentionPlan,
    kv_lens: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Requests of one token count and similar lengths are padded to one shape, and run together."""
    out, (_, heads, dim), kv_heads = torch.zeros_like(q), q.shape, cache.data.shape[2]
    for which, count in _alike(metadata):
        own = metadata.query_starts[which, None] + torch.arange(count, device=q.device)
        visible = _visibility(metadata, which, own, plan.window, kv_lens)
        # A key that no query sees may hold anything, so one that they do see stands in for it.
        seen = visible.any(1)
        key = torch.arange(seen.shape[1], device=q.device).where(seen, seen.max(1, True).indices)
        page, offset = cache.locate(metadata.req_indices[which, None], key)
        head = torch.arange(kv_heads, device=q.device)[:, None]
        k, v = (half[page[:, None], head, offset[:, None]].float() for half in cache.data)
        queries = q[own].transpose(1, 2).reshape(len(which) * kv_heads, -1, dim).float()
        scores = (queries * (scale or dim**-0.5)) @ k.flatten(0, 1).mT
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        scores.view(len(which), heads, count, -1).masked_fill_(~visible[:, None], -torch.inf)
        mixed = (scores.softmax(2) @ v.flatten(0, 1)).view(len(which), heads, count, dim)
        if sinks is not None:  # The keys keep this share of a softmax that includes the sink.
            total = scores.logsumexp(2).view(len(which), heads, count)
            mixed *= (total - sinks.float()[:, None]).sigmoid()[..., None]
        out[own] = mixed.transpose(1, 2).to(q.dtype)
    return out


def _alike(metadata: AttentionMetadata) -> list[tuple[Tensor, int]]:
    """Returns groups of requests, each with the token count that they share."""
    groups: list[tuple[list[int], int]] = []
    sizes = torch.stack([metadata.query_lens, metadata.context_lens], 1).tolist()
    for request in sorted(range(len(sizes)), key=sizes.__getitem__):
        count, cached = sizes[request]
        if not count:
            continue
        members, shared = groups[-1] if groups else ([], 0)
        if shared == count and (len(members) + 1) * (cached + count) <= _REF_KEYS:
            members.append(request)
        else:
            groups.append(([request], count))
    return [(metadata.req_indices.new_tensor(members), count) for members, count in groups]


def _visibility(
    metadata: AttentionMetadata, which: Tensor, own: Tensor, window: int, kv_lens: Tensor | None
) -> Tensor:
    """Returns [requests, tokens, keys]: which keys each query sees."""
    cached = metadata.context_lens[which, None, None]
    drafts_at = cached + metadata.draft_offsets[which, None, None]
    index = cached + torch.arange(own.shape[1], device=own.device)[:, None]
    ends = index + 1 if kv_lens is None else kv_lens[own][:, :, None]
    key = torch.arange(int(ends.max()), device=own.device)
    visible, depth = key < ends, torch.zeros_like(index)
    if (ancestors := metadata.ancestors[own][:, :, None]).any():
        depth = (ancestors >> torch.arange(63, device=own.device) & 1).sum(2, keepdim=True)
        if kv_lens is None:
            visible &= (key < drafts_at) | (ancestors >> (key - drafts_at).clamp(0, 62) & 1 == 1)
    if window:
        visible &= key > index.minimum(drafts_at - 1) + depth - window
    return visible
