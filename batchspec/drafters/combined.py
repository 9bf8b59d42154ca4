"""A draft model or head proposes beside suffix lookup, and each request takes the likelier."""

from dataclasses import replace

import torch
from torch import Tensor

from batchspec.drafters.protocol import DraftContext, Drafter
from batchspec.drafters.step import Accepted, Drafts
from batchspec.layers.batch import Batch


class CombinedDrafter:
    num_proposers = 2

    def __init__(self, learned: Drafter, suffix: Drafter) -> None:
        self.max_drafts = max(learned.max_drafts, suffix.max_drafts)
        self.depths = (0, *learned.depths)
        self.branches, self.needs = learned.branches, learned.needs
        self.priors = torch.cat([learned.priors, suffix.priors])
        self._learned, self._suffix = learned, suffix

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        def proposal(drafter: Drafter) -> Drafts:
            own = limits.clamp(max=max(drafter.max_drafts, drafter.needs.slots))
            return drafter.propose(context, req_indices, own, depth).widened(self.max_drafts)

        second = proposal(self._suffix)
        nothing = replace(second, buckets=torch.full_like(second.buckets, -1))
        first = proposal(self._learned) if depth else nothing
        buckets = second.buckets.where(
            second.buckets < 0, second.buckets + len(self._learned.priors)
        )
        pairs = [
            (first.tokens, second.tokens),
            (first.parents, second.parents),
            (first.buckets, buckets),
        ]
        return Drafts(*(torch.stack(pair, 1).flatten(0, 1) for pair in pairs))

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        self._learned.observe(context, batch, accepted)
        self._suffix.observe(context, batch, accepted)
