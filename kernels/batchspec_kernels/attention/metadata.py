"""Where requests lie in a flat batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

PREFIX_STEP = 64  # A shared prefix is a multiple of this long, so it ends with a block of keys.


@dataclass(frozen=True)
class AttentionMetadata:
    """Each request has one segment of the batch: its uncached tokens, then its drafts."""

    req_indices: Tensor  # [requests] each request's index in the page tables
    query_starts: Tensor  # [requests] the segment's first token in the flat batch
    query_lens: Tensor  # [requests] the segment's tokens, drafts included; 0 for padding
    context_lens: Tensor  # [requests] tokens in the cache before the segment
    # [requests] The first draft lies this far after the segment's start. The offset is negative
    # where a drafter adds a level to a tree whose first drafts are already in its cache.
    draft_offsets: Tensor
    ancestors: Tensor  # [tokens] Bit j is set if the token is draft j or descends from it.
    decode_only: bool = False  # No segment has more than one token, which saves attention a launch.
    # [2, requests] Neighbouring requests may form a group whose first cached tokens are the same.
    # The first row has that prefix's length for each member. The second has the group's size at its
    # first member. Both are 0 elsewhere. This saves reads, and changes no result.
    shared: Tensor | None = None


def owners(query_lens: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's segment, its offset in that segment, and whether it is no padding.

    The segments lie one after another in a batch of `size` tokens.
    """
    ends = query_lens.cumsum(0)
    token = torch.arange(size, device=query_lens.device)
    segment = torch.searchsorted(ends, token, right=True).clamp(max=len(query_lens) - 1)
    used = token < ends[-1]
    return segment, (token - (ends - query_lens)[segment]) * used, used
