"""The part of a step's batch that became text, from which a drafter brings its KV up to date."""

from dataclasses import replace

import torch
from torch import Tensor

from batchspec.drafters.step import Accepted, RequestStates
from batchspec.layers.batch import Batch
from batchspec_kernels.attention.metadata import owners


def accepted_batch(
    state: RequestStates, batch: Batch, accepted: Accepted, shift: int = 0
) -> tuple[Batch, Tensor]:
    """Returns a batch of each request's uncached tokens and accepted drafts, as one chain.

    Its segments start where those of `batch` do. With `shift`, each position holds the token that
    many positions later. The second result [tokens] tells where each position lay in `batch`.
    """
    metadata = batch.metadata
    counts = state.cached[metadata.req_indices] - metadata.context_lens
    request, offset, used = owners(metadata.query_lens, len(batch.tokens))
    used &= offset < counts[request]
    req_index = metadata.req_indices[request]
    index = (metadata.context_lens[request] + offset) * used
    depth = offset - metadata.draft_offsets[request]
    detour = (accepted.paths[request, depth.clamp(min=0)] - depth) * (used & (depth >= 0))
    kept = Batch(
        tokens=state.tokens[req_index, index + shift].long(),
        positions=index,
        req_indices=req_index,
        kv_indices=index.masked_fill(~used, -1),
        metadata=replace(
            metadata, query_lens=counts, draft_offsets=counts, ancestors=torch.zeros_like(req_index)
        ),
    )
    return kept, torch.arange(len(index), device=index.device) + detour


def last_tokens(kept: Batch) -> Tensor:
    """Returns where each request's last token lies in an accepted batch, [requests]."""
    return (kept.metadata.query_starts + kept.metadata.query_lens - 1).clamp(min=0)
