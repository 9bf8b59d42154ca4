"""The part of a step's batch that became text, from which a drafter brings its KV up to date."""

from dataclasses import replace

import torch
from torch import Tensor

from batchspec.layers.batch import Accepted, Batch, RequestRows
from batchspec_kernels.attention.metadata import owners
from batchspec_kernels.attention.paging import slots_of


def kept_batch(
    state: RequestRows, batch: Batch, accepted: Accepted, shift: int = 0
) -> tuple[Batch, Tensor]:
    """Each request's uncached tokens, then its accepted drafts as a chain, from the same start.

    With `shift`, each place holds the token that many positions later. Also returns [tokens],
    where each place's position was in `batch`.
    """
    segments = batch.segments
    counts = state.cached[segments.rows] - segments.cached
    request, offset, used = owners(segments.counts, len(batch.tokens))
    used &= offset < counts[request]
    row, index = segments.rows[request], (segments.cached[request] + offset) * used
    depth = offset - segments.uncached[request]
    detour = (accepted.paths[request, depth.clamp(min=0)] - depth) * (used & (depth >= 0))
    kept = Batch(
        tokens=state.tokens[row, index + shift].long(),
        positions=index,
        slots=slots_of(state.page_table, row, index).masked_fill(~used, -1),
        segments=replace(segments, counts=counts, uncached=counts, ancestors=torch.zeros_like(row)),
    )
    return kept, torch.arange(len(index), device=index.device) + detour
