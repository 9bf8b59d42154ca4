"""Where requests lie in a flat batch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Each request has one segment: its uncached tokens, then its drafts."""

    req_indices: Tensor  # [requests] row of the page table
    query_starts: Tensor  # [requests] first token in the flat batch
    query_lens: Tensor  # [requests] tokens, drafts included; 0 for padding
    context_lens: Tensor  # [requests] tokens in the cache before the segment
    # [requests] from the segment's start to the request's first draft: its tokens that are not
    # drafts, or less than 0 where a drafter adds a level to a tree that is already in its cache
    draft_offsets: Tensor
    ancestors: Tensor  # [tokens] bit j is set if the token is draft j or descends from it
    page_table: Tensor  # [max_requests, pages a row] int32
    decode_only: bool = False  # a promise that no count is above 1, which saves attention a launch


def owners(counts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `size` places filled by runs of `counts`: each one's run, offset, and whether used."""
    ends = counts.cumsum(0)
    place = torch.arange(size, device=counts.device)
    run = torch.searchsorted(ends, place, right=True).clamp(max=len(counts) - 1)
    used = place < ends[-1]
    return run, (place - (ends - counts)[run]) * used, used
