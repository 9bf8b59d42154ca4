"""Gives the step's draft budget to the likeliest drafts, whichever requests they belong to."""

import torch
from torch import Tensor

from batchspec.drafters.step import Accepted, Drafts
from batchspec.engine.schedule.budget import ACCEPT_PROB_BINS
from batchspec_kernels import Kernels
from batchspec_kernels.spec.select import COST_UNIT, Proposals, SelectedDrafts

_PRIOR_WEIGHT = 4.0  # A drafter's prior counts as this many observations.
# A confidence bucket remembers this many observations, so that its estimate follows the job.
_MAX_OBSERVATIONS = 4096.0


class DraftSelector:
    """Holds the step's proposals, and calibrates each bucket's acceptance probability."""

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

        self.chosen = SelectedDrafts(zeros(requests), zeros(3, requests, max_drafts))
        # The host reads these counts of drafts, by depth and by bin of acceptance probability.
        self.proposed = zeros(max_drafts, ACCEPT_PROB_BINS)
        self._kernels = kernels
        self._offers = Proposals(*(zeros(requests * num_proposers, max_drafts) for _ in range(4)))
        # Both counts are [buckets, 2]: the drafts tried, and those that were correct.
        one_observation = torch.stack([torch.ones_like(priors), priors], 1).float()
        self._prior_counts = _PRIOR_WEIGHT * one_observation
        self._counts = torch.zeros_like(self._prior_counts)
        self._costs = self._bucket_costs().int()

    @property
    def accept_probs(self) -> Tensor:
        """The calibrated acceptance probability of each confidence bucket, [buckets]."""
        tried, correct = (self._counts + self._prior_counts).unbind(1)
        return correct / tried

    def offer(self, drafts: Drafts) -> None:
        """Take the proposals for the step's first requests."""
        proposals = len(drafts.tokens)
        self._offers.tokens[:proposals] = drafts.tokens
        self._offers.parents[:proposals] = drafts.parents
        self._offers.buckets[:proposals] = drafts.buckets

    def select(self, limits: Tensor, budget: Tensor) -> None:
        """Choose at most `budget` drafts, and only among each request's first `limits`."""
        self._kernels.select_drafts(
            self._offers, limits, self._costs, budget, self.chosen, self.proposed
        )

    def learn(self, accepted: Accepted) -> None:
        """Count each draft whose parent was reached as correct or not, even if it was not verified.

        The target's token after that parent is known either way, so the estimates keep improving
        while the budget is zero, and for a proposer that never wins.
        """
        self._kernels.tally_drafts(self._offers, accepted.tokens, accepted.counts, self._counts)
        self._counts /= (self._counts[:, :1] / _MAX_OBSERVATIONS).clamp(min=1)
        self._costs.copy_(self._bucket_costs())

    def _bucket_costs(self) -> Tensor:
        return (-COST_UNIT * self.accept_probs.log()).clamp(1, 7 * COST_UNIT)
