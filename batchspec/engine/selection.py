"""Gives the step's draft budget to the likeliest drafts, whichever requests they belong to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.batch import Accepted, Drafts
from batchspec.engine.budget import CHANCE_BANDS

_PRIOR_WEIGHT = 4.0  # observations that a drafter's guess is worth
_HORIZON = 4096.0  # observations remembered per kind, so that estimates follow the job


@dataclass(frozen=True)
class Chosen:
    """The drafts to verify, packed to the front of each request's columns, parents first."""

    counts: Tensor  # [requests]
    # [3, requests, width + 1]: tokens; depths, 1 for a child of the root; and ancestors, as bit
    # masks over the packed columns. The last column collects what was dropped.
    drafts: Tensor


class DraftSelector:
    """Holds the step's proposals, and what the job has shown about each kind of draft."""

    def __init__(
        self, requests: int, width: int, priors: Tensor, device: torch.device, rivals: int = 1
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        self.chosen = Chosen(zeros(requests), zeros(3, requests, width + 1))
        self.proposed = zeros(width, CHANCE_BANDS)  # drafts by depth and chance, for the host
        self._rivals, lines = rivals, requests * rivals
        self._drafts = Drafts(*zeros(3, lines, width))
        self._lineage = zeros(lines, width, width).bool()  # [line, i, j]: j is i or its ancestor
        self._priors = priors.float().to(device)
        self._tried, self._kept = self._priors.new_zeros(2, len(priors))

    @property
    def chances(self) -> Tensor:
        """[kinds] calibrated. Below 1, so that a child always ranks after its parent."""
        chances: Tensor = (self._kept + _PRIOR_WEIGHT * self._priors) / (
            self._tried + _PRIOR_WEIGHT
        )
        return chances.clamp(0.001, 0.999)

    def offer(self, drafts: Drafts) -> None:
        """Take the proposals for the step's first requests."""
        lines = len(drafts.tokens)
        self._drafts.tokens[:lines] = drafts.tokens
        self._drafts.parents[:lines] = drafts.parents
        self._drafts.kinds[:lines] = drafts.kinds

    def select(self, limits: Tensor, budget: Tensor) -> None:
        """Choose at most `budget` drafts, and only among each request's first `limits`."""
        drafts, chosen = self._drafts, self.chosen
        width = drafts.tokens.shape[1]
        beyond = torch.arange(width, device=limits.device) >= self._per_line(limits)[:, None]
        drafts.kinds.masked_fill_(beyond, -1)
        lineage = self._lineage.copy_(_lineage(drafts.parents))
        own = self.chances.log()[drafts.kinds].masked_fill(drafts.kinds < 0, -torch.inf)
        scores = own[:, None, :].where(lineage, 0.0).sum(2)  # log P(the whole path is accepted)
        tokens, depths = drafts.tokens, lineage.sum(2)
        levels = depths - 1  # the drafting that each draft takes
        if self._rivals > 1:
            rival = scores.exp().sum(1).view(-1, self._rivals).argmax(1)
            line = torch.arange(len(rival), device=rival.device) * self._rivals + rival
            tokens, depths, scores, lineage = (t[line] for t in (tokens, depths, scores, lineage))
            levels = (depths - 1) * (rival == 0)[:, None]
        exists = scores > -torch.inf

        order = scores.flatten().argsort(descending=True, stable=True)
        affordable = torch.arange(len(order), device=order.device) < budget
        picked = (
            torch.empty_like(affordable).scatter_(0, order, affordable).view_as(exists) & exists
        )
        columns = (picked.cumsum(1) - 1).masked_fill(~picked, width)
        bits = picked.long() << columns
        chosen.counts.copy_(picked.sum(1))
        fields = torch.stack([tokens, depths, (lineage * bits[:, None, :]).sum(2)])
        chosen.drafts.scatter_(2, columns.expand_as(fields), fields)

        cells = levels * CHANCE_BANDS + (scores.exp() * CHANCE_BANDS).long()
        self.proposed.zero_().view(-1).index_add_(0, cells.flatten(), exists.flatten().long())

    def learn(self, accepted: Accepted) -> None:
        """Score each draft whose parent was reached, verified or not.

        The target's token after that parent is known either way, so the estimates keep improving
        while the budget is zero, and for a rival that is never taken.
        """
        drafts, lineage = self._drafts, self._lineage
        depths = lineage.sum(2)
        known = (drafts.kinds >= 0) & (depths <= self._per_line(accepted.counts)[:, None])
        right = known & (drafts.tokens == self._per_line(accepted.tokens).gather(1, depths - 1))
        right_on_path = (lineage & right[:, None, :]).sum(2)
        tried = known & (right_on_path - right.long() == depths - 1)
        kinds = drafts.kinds.clamp(min=0).flatten()
        self._tried.index_add_(0, kinds, tried.flatten().float())
        self._kept.index_add_(0, kinds, (tried & right).flatten().float())
        fading = _HORIZON / self._tried.clamp(min=_HORIZON)
        self._tried *= fading
        self._kept *= fading

    def _per_line(self, per_request: Tensor) -> Tensor:
        return per_request if self._rivals == 1 else per_request.repeat_interleave(self._rivals, 0)


def _lineage(parents: Tensor) -> Tensor:
    """Pointer jumping: each round doubles how far up every draft has looked."""
    requests, width = parents.shape
    own = torch.arange(width, device=parents.device)
    up = parents.where(parents >= 0, own)
    lineage = (own == own[:, None]).expand(requests, width, width)
    for _ in range((width - 1).bit_length()):
        lineage = lineage | lineage.gather(1, up[:, :, None].expand_as(lineage))
        up = up.gather(1, up)
    return lineage
