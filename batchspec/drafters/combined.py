"""A draft model or head proposes beside suffix lookup, and each request takes the likelier.

A draft is accepted more often when the two proposers agree on it, and less often when they differ.
So each confidence bucket has a copy for each case, and the engine calibrates the copies separately.
"""

import torch
from torch import Tensor

from batchspec.drafters.protocol import DraftContext, Drafter
from batchspec.drafters.step import Accepted, Drafts
from batchspec.layers.batch import Batch

# These shift a draft's prior log odds of acceptance: if there is no other draft to compare it with,
# if the proposers agree, and if they differ. `_agreement` returns an index into them.
_PRIOR_SHIFTS = (0.0, 1.5, -1.5)


class CombinedDrafter:
    num_proposers = 2

    def __init__(self, learned: Drafter, suffix: Drafter) -> None:
        self.max_drafts = max(learned.max_drafts, suffix.max_drafts)
        self.depths = (0, *learned.depths)
        self.branches, self.needs = learned.branches, learned.needs
        odds = torch.cat([learned.priors, suffix.priors]).logit()
        self.priors = torch.cat([odds + shift for shift in _PRIOR_SHIFTS]).sigmoid()
        self._learned, self._suffix = learned, suffix

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        def proposal(drafter: Drafter) -> Drafts:
            own = limits.clamp(max=max(drafter.max_drafts, drafter.needs.slots))
            return drafter.propose(context, req_indices, own, depth).widened(self.max_drafts)

        second = proposal(self._suffix)
        own = second.buckets.where(second.buckets < 0, second.buckets + len(self._learned.priors))
        if depth:
            first = proposal(self._learned)
            offsets = _agreement(first, second) * (len(self.priors) // len(_PRIOR_SHIFTS))
            buckets = (first.buckets + offsets, own + offsets)
        else:
            first, buckets = second, (torch.full_like(own, -1), own)
        pairs = [(first.tokens, second.tokens), (first.parents, second.parents), buckets]
        return Drafts(*(torch.stack(pair, 1).flatten(0, 1) for pair in pairs))

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        self._learned.observe(context, batch, accepted)
        self._suffix.observe(context, batch, accepted)


def _agreement(first: Drafts, second: Drafts) -> Tensor:
    """Returns [requests, max_drafts]: 1 along a shared chain, 2 where it forks, and otherwise 0.

    `second` is a chain. If `first` is a tree, only its leading columns that form a chain count.
    A column in which either has no draft gets 0, so an offset never changes a bucket of -1.
    """
    contested = (first.buckets.minimum(second.buckets) >= 0) & (first.parents == second.parents)
    differs = (~contested | (first.tokens != second.tokens)).long()
    return (1 + differs) * (contested & (differs.cumsum(1) == differs))
