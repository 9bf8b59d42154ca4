"""Gives the step's draft budget to the likeliest drafts, whichever requests they belong to."""

import torch
from torch import Tensor

from batchspec.engine.schedule.budget import ACCEPT_PROB_BINS
from batchspec.layers.batch import Accepted, Drafts
from batchspec_kernels import Kernels
from batchspec_kernels.spec.select import COST_UNIT, Chosen, Offers

_PRIOR_WEIGHT = 4.0  # observations that a drafter's guess is worth
_HORIZON = 4096.0  # observations remembered per kind, so that estimates follow the job


class DraftSelector:
    """Holds the step's proposals, and what the job has shown about each kind of draft."""

    def __init__(
        self,
        requests: int,
        max_drafts: int,
        priors: Tensor,
        kernels: Kernels,
        num_proposers: int = 1,
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return priors.new_zeros(shape, dtype=torch.int64)

        self.chosen = Chosen(zeros(requests), zeros(3, requests, max_drafts))
        self.proposed = zeros(
            max_drafts, ACCEPT_PROB_BINS
        )  # drafts by depth and chance, for the host
        self._kernels = kernels
        self._offers = Offers(*(zeros(requests * num_proposers, max_drafts) for _ in range(4)))
        # [kinds, 2]: drafts tried, and those that were right
        self._guessed = _PRIOR_WEIGHT * torch.stack([torch.ones_like(priors), priors], 1).float()
        self._seen = torch.zeros_like(self._guessed)
        self._costs = self._bucket_costs().int()

    @property
    def chances(self) -> Tensor:
        """[kinds] calibrated."""
        tried, right = (self._seen + self._guessed).unbind(1)
        return right / tried

    def offer(self, drafts: Drafts) -> None:
        """Take the proposals for the step's first requests."""
        lines = len(drafts.tokens)
        self._offers.tokens[:lines] = drafts.tokens
        self._offers.parents[:lines] = drafts.parents
        self._offers.buckets[:lines] = drafts.buckets

    def select(self, limits: Tensor, budget: Tensor) -> None:
        """Choose at most `budget` drafts, and only among each request's first `limits`."""
        self._kernels.select_drafts(
            self._offers, limits, self._costs, budget, self.chosen, self.proposed
        )

    def learn(self, accepted: Accepted) -> None:
        """Score each draft whose parent was reached, verified or not.

        The target's token after that parent is known either way, so the estimates keep improving
        while the budget is zero, and for a rival that is never taken.
        """
        self._kernels.tally_drafts(self._offers, accepted.tokens, accepted.counts, self._seen)
        self._seen /= (self._seen[:, :1] / _HORIZON).clamp(min=1)
        self._costs.copy_(self._bucket_costs())

    def _bucket_costs(self) -> Tensor:
        return (-COST_UNIT * self.chances.log()).clamp(1, 7 * COST_UNIT)
