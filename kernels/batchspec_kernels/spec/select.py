"""Picks a step's likeliest drafts, and counts how often each confidence bucket is correct.

A draft's cost is minus the log of its acceptance probability, as an integer. It is at least 1 more
than its parent's cost, so a parent is picked before its children. Costs are capped, and at the cap
the order of indices keeps parents first.

Each proposer makes one proposal, a tree of drafts, for each request. The request takes the proposal
with the most expected accepted tokens, which is called its winner.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

COST_UNIT = 256  # This much cost divides a probability by e.
_NONE = 2**12  # This is the cost of a missing draft; real drafts cost less.
_BLOCK = 8192


@dataclass(frozen=True)
class Proposals:
    """The step's proposals.

    Each tensor is [requests * proposers, max_drafts], and a request's proposals are adjacent.
    """

    tokens: Tensor
    parents: Tensor  # an earlier draft, or -1 for the root
    buckets: Tensor  # the confidence bucket, or -1 for no draft
    ancestors: Tensor  # bit j is set if the draft is j or descends from it


@dataclass(frozen=True)
class SelectedDrafts:
    """The drafts to verify, packed to the front of each request's columns, parents first."""

    counts: Tensor  # [requests]
    # [3, requests, max_drafts]: tokens; depths, 1 for a child of the root; and ancestors, as bit
    # masks over the packed columns. Columns past a request's count are undefined.
    drafts: Tensor


@triton.jit
def _members(masks, column):
    """Unpacks bit masks into a matrix, whose element [i, j] is bit j of mask i."""
    return ((masks[:, None] >> column[None, :]) & 1).to(tl.int32)


@triton.jit
def _cost_drafts(
    parents_ptr,
    buckets_ptr,
    ancestors_ptr,
    limits_ptr,
    bucket_costs_ptr,
    costs_ptr,
    winners_ptr,
    proposed_ptr,
    PROPOSERS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    UNIT: tl.constexpr,
    NONE: tl.constexpr,
):
    request, column = tl.program_id(0), tl.arange(0, BLOCK)
    limit = tl.minimum(tl.load(limits_ptr + request), MAX_DRAFTS).to(tl.int32)
    best_costs, levels = tl.full((BLOCK,), NONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
    best_expected, best_proposal = tl.zeros((), tl.int32), request * PROPOSERS
    for proposer in tl.static_range(PROPOSERS):
        at = (request * PROPOSERS + proposer) * MAX_DRAFTS + column
        parents = tl.load(parents_ptr + at, column < limit, -1)
        buckets = tl.load(buckets_ptr + at, column < limit, -1)
        masks = tl.full((BLOCK,), 1, tl.int64) << column
        for draft in range(limit):
            masks |= tl.where(parents == draft, tl.sum(tl.where(column == draft, masks, 0)), 0)
        members = _members(masks, column)
        missing = tl.sum(members * (buckets < 0).to(tl.int32)[None, :], axis=1) > 0
        costs = tl.sum(
            members * tl.load(bucket_costs_ptr + buckets, buckets >= 0, 0)[None, :], axis=1
        )
        costs = tl.where(missing, NONE, tl.minimum(costs, NONE - 1))
        tl.store(ancestors_ptr + at, tl.where(missing, 0, masks), column < MAX_DRAFTS)
        expected = tl.sum((tl.exp(-costs.to(tl.float32) / UNIT) * 1024).to(tl.int32))
        if (expected > best_expected) | (proposer == 0):
            best_expected, best_costs = expected, costs
            best_proposal = request * PROPOSERS + proposer
            levels = (tl.sum(members, axis=1) - 1) * (proposer == 0)
    tl.store(costs_ptr + request * MAX_DRAFTS + column, best_costs, column < MAX_DRAFTS)
    tl.store(winners_ptr + request, best_proposal)
    bins = (tl.exp(-best_costs.to(tl.float32) / UNIT) * BINS).to(tl.int32)
    tl.atomic_add(proposed_ptr + levels * BINS + bins, 1, best_costs < NONE, sem="relaxed")


@triton.jit(do_not_specialize=["budget_ptr", "size"])
def _find_cut(costs_ptr, budget_ptr, cut_ptr, size, NONE: tl.constexpr, BLOCK: tl.constexpr):
    """Finds the largest bound on cost * size + index that admits no more drafts than the budget."""
    budget = tl.load(budget_ptr)
    low, high = tl.zeros((), tl.int64), size.to(tl.int64) * NONE
    middle = high  # The search tries all drafts first, since a fixed budget admits them all.
    while low < high:
        cost, ties = (middle // size).to(tl.int32), (middle % size).to(tl.int32)
        below = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, size, BLOCK):
            index = start + tl.arange(0, BLOCK)
            costs = tl.load(costs_ptr + index, index < size, NONE)
            below += (costs < cost + (index < ties).to(tl.int32)).to(tl.int32)
        count = tl.sum(below)
        high = tl.where(count < budget, high, tl.where(count == budget, middle, middle - 1))
        low = tl.where(count <= budget, middle, low)
        middle = (low + high + 1) // 2
    tl.store(cut_ptr, low)


@triton.jit
def _pack_drafts(
    tokens_ptr,
    ancestors_ptr,
    costs_ptr,
    winners_ptr,
    cut_ptr,
    counts_ptr,
    drafts_ptr,
    MAX_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, column, size = tl.program_id(0), tl.arange(0, BLOCK), tl.num_programs(0) * MAX_DRAFTS
    index, at = request * MAX_DRAFTS + column, tl.load(winners_ptr + request) * MAX_DRAFTS + column
    ranks = tl.load(costs_ptr + index, column < MAX_DRAFTS, 0).to(tl.int64) * size + index
    picked = (ranks < tl.load(cut_ptr)) & (column < MAX_DRAFTS)
    packed = tl.cumsum(picked.to(tl.int32), 0) - 1
    members = _members(tl.load(ancestors_ptr + at, picked, 0), column)
    masks = tl.sum(members.to(tl.int64) << tl.maximum(packed, 0)[None, :], axis=1)
    drafts_ptr += request * MAX_DRAFTS + packed
    tl.store(drafts_ptr, tl.load(tokens_ptr + at, picked, 0), picked)
    tl.store(drafts_ptr + size, tl.sum(members, axis=1), picked)
    tl.store(drafts_ptr + 2 * size, masks, picked)
    tl.store(counts_ptr + request, tl.sum(picked.to(tl.int32)))


def select_drafts(
    offers: Proposals,  # `ancestors` is written: 0 for a draft that is missing or an orphan
    limits: Tensor,  # [requests] only this many of a proposal's first drafts may be chosen
    bucket_costs: Tensor,  # [buckets] int32
    budget: Tensor,  # []
    chosen: SelectedDrafts,  # written
    proposed: Tensor,  # [max_drafts, bins], written
) -> None:
    """Chooses at most `budget` drafts, the cheapest first. A tie goes to the earlier draft.

    `proposed` counts the winners' drafts by depth and by bin of acceptance probability. The drafts
    of every proposer but the first are counted as children of the root.
    """
    requests, (num_proposals, max_drafts) = len(limits), offers.tokens.shape
    costs = bucket_costs.new_empty(requests, max_drafts)
    winners, cut = bucket_costs.new_empty(requests), limits.new_empty(1)
    block = _columns(max_drafts)
    _cost_drafts[(requests,)](
        offers.parents,
        offers.buckets,
        offers.ancestors,
        limits,
        bucket_costs,
        costs,
        winners,
        proposed.zero_(),
        num_proposals // requests,
        max_drafts,
        block,
        proposed.shape[1],
        COST_UNIT,
        _NONE,
        num_warps=_warps(block),
    )
    span = min(_BLOCK, _columns(requests * max_drafts))
    _find_cut[(1,)](costs, budget, cut, requests * max_drafts, _NONE, span, num_warps=8)
    _pack_drafts[(requests,)](
        offers.tokens,
        offers.ancestors,
        costs,
        winners,
        cut,
        chosen.counts,
        chosen.drafts,
        max_drafts,
        block,
        num_warps=_warps(block),
    )


def select_drafts_ref(
    offers: Proposals,
    limits: Tensor,
    bucket_costs: Tensor,
    budget: Tensor,
    chosen: SelectedDrafts,
    proposed: Tensor,
) -> None:
    requests, (num_proposals, max_drafts) = len(limits), offers.tokens.shape
    num_proposers = num_proposals // requests
    column = torch.arange(max_drafts, device=limits.device)
    offered = (offers.buckets >= 0) & (column < limits.repeat_interleave(num_proposers)[:, None])
    members = _lineage(offers.parents)
    exists = ~(members & ~offered[:, None]).any(2)
    offers.ancestors.copy_((members.long() << column).sum(2) * exists)
    costs = (members * bucket_costs[offers.buckets][:, None]).sum(2).clamp(max=_NONE - 1)
    accept_probs = (-costs / COST_UNIT).exp() * exists
    proposer = (accept_probs * 1024).long().sum(1).view(requests, num_proposers).argmax(1)
    winner = torch.arange(requests, device=limits.device) * num_proposers + proposer
    members, exists, accept_probs = members[winner], exists[winner], accept_probs[winner]
    depths = members.sum(2)

    order = costs[winner].where(exists, _NONE).flatten().argsort(stable=True)
    picked = (order.argsort() < budget).view_as(exists) & exists
    packed = (picked.cumsum(1) - 1).clamp(min=0)
    fields = [offers.tokens[winner], depths, (members.long() << packed[:, None]).sum(2)]
    chosen.drafts[:, picked.nonzero()[:, 0], packed[picked]] = torch.stack(fields)[:, picked]
    chosen.counts.copy_(picked.sum(1))
    bins = proposed.shape[1]
    cells = (depths - 1) * (proposer == 0)[:, None] * bins + (accept_probs * bins).long()
    proposed.copy_(cells[exists].bincount(minlength=proposed.numel()).view_as(proposed))


def _lineage(parents: Tensor) -> Tensor:
    """Returns [proposals, i, j]: whether draft j is draft i or an ancestor of it.

    Each round of pointer jumping doubles how far up the tree a draft has looked.
    """
    num_proposals, max_drafts = parents.shape
    own = torch.arange(max_drafts, device=parents.device)
    up = parents.where(parents >= 0, own)
    lineage = (own == own[:, None]).expand(num_proposals, max_drafts, max_drafts)
    for _ in range((max_drafts - 1).bit_length()):
        lineage = lineage | lineage.gather(1, up[:, :, None].expand_as(lineage))
        up = up.gather(1, up)
    return lineage


@triton.jit
def _tally_drafts(
    tokens_ptr,
    buckets_ptr,
    ancestors_ptr,
    emitted_ptr,
    counts_ptr,
    tallies_ptr,
    STRIDE: tl.constexpr,
    PROPOSERS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, column = tl.program_id(0) // PROPOSERS, tl.arange(0, BLOCK)
    at = tl.program_id(0) * MAX_DRAFTS + column
    members = _members(tl.load(ancestors_ptr + at, column < MAX_DRAFTS, 0), column)
    depths = tl.sum(members, axis=1)
    known = (depths > 0) & (depths <= tl.load(counts_ptr + request))
    truth = tl.load(emitted_ptr + request * STRIDE + depths - 1, known, 0)
    correct = (known & (tl.load(tokens_ptr + at, known, 0) == truth)).to(tl.int32)
    tried = known & (tl.sum(members * correct[None, :], axis=1) - correct == depths - 1)
    tallies_ptr += 2 * tl.load(buckets_ptr + at, tried, 0)
    tl.atomic_add(tallies_ptr, 1.0, tried, sem="relaxed")
    tl.atomic_add(tallies_ptr + 1, 1.0, tried & (correct > 0), sem="relaxed")


def tally_drafts(
    offers: Proposals,  # as `select_drafts` left them
    emitted: Tensor,  # [requests, max_drafts + 1]; requests may be strided
    counts: Tensor,  # [requests] how many tokens of `emitted` are valid
    tallies: Tensor,  # [buckets, 2] fp32, added to: drafts tried, and those that were correct
) -> None:
    """Counts each bucket's drafts. A draft is tried if its parent was reached, verified or not."""
    num_proposals, max_drafts = offers.tokens.shape
    block = _columns(max_drafts)
    _tally_drafts[(num_proposals,)](
        offers.tokens,
        offers.buckets,
        offers.ancestors,
        emitted,
        counts,
        tallies,
        emitted.stride(0),
        num_proposals // len(counts),
        max_drafts,
        block,
        num_warps=_warps(block),
    )


def tally_drafts_ref(offers: Proposals, emitted: Tensor, counts: Tensor, tallies: Tensor) -> None:
    num_proposals, max_drafts = offers.tokens.shape
    emitted, counts = (t.repeat_interleave(num_proposals // len(t), 0) for t in (emitted, counts))
    members = offers.ancestors[:, :, None] >> torch.arange(max_drafts, device=counts.device) & 1
    depths = members.sum(2)
    known = (depths > 0) & (depths <= counts[:, None])
    correct = known & (offers.tokens == emitted.gather(1, (depths - 1).clamp(min=0)))
    tried = known & ((members * correct[:, None]).sum(2) - correct.long() == depths - 1)
    tallies.index_add_(0, offers.buckets[tried], torch.stack([tried, correct], 2)[tried].float())


def _warps(block: int) -> int:
    return 1 if block <= 16 else 4


def _columns(max_drafts: int) -> int:
    return max(2, triton.next_power_of_2(max_drafts))
