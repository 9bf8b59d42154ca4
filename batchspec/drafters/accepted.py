"""The part of a step's batch that became text, from which a drafter brings its KV up to date."""

from dataclasses import replace

import torch
from torch import Tensor

from batchspec.layers.batch import Accepted, Batch, RequestStates
from batchspec_kernels.attention.metadata import owners
from batchspec_kernels.attention.paging import slots_of


def accepted_batch(
    state: RequestStates, batch: Batch, accepted: Accepted, shift: int = 0
) -> tuple[Batch, Tensor]:
    """Each request's uncached tokens, then its accepted drafts as a chain, from the same start.

    With `shift`, each place holds the token that many positions later. Also returns [tokens],
    where each place's position was in `batch`.
    """
    metadata = batch.metadata
    counts = state.cached[metadata.req_indices] - metadata.context_lens
    request, offset, used = owners(metadata.query_lens, len(batch.tokens))
    used &= offset < counts[request]
    req_index, index = (
        metadata.req_indices[request],
        (metadata.context_lens[request] + offset) * used,
    )
    depth = offset - metadata.draft_offsets[request]
    detour = (accepted.paths[request, depth.clamp(min=0)] - depth) * (used & (depth >= 0))
    kept = Batch(
        tokens=state.tokens[req_index, index + shift].long(),
        positions=index,
        slots=slots_of(state.page_table, req_index, index).masked_fill(~used, -1),
        metadata=replace(
            metadata, query_lens=counts, draft_offsets=counts, ancestors=torch.zeros_like(req_index)
        ),
    )
    return kept, torch.arange(len(index), device=index.device) + detour
