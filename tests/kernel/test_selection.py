import random

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.spec import select as selection
from batchspec_kernels.spec.select import Proposals, SelectedDrafts
from trees import random_parents


def step(kernels, requests, num_proposers, width, budget):
    """All that selecting and tallying write, for random trees with gaps and equal costs."""
    torch.manual_seed(width)
    rng, lines = random.Random(width), requests * num_proposers
    parents = torch.tensor([random_parents(rng, width) for _ in range(lines)])
    tokens, buckets = torch.randint(2, (lines, width)), torch.randint(-1, 8, (lines, width))
    offers = Proposals(tokens, parents, buckets, torch.full_like(buckets, 77))
    limits = torch.randint(width + 1, (requests,)).index_fill(0, torch.tensor([0]), width + 3)
    costs = torch.tensor([1, 1, 30, 30, 90, 200, 700, 1792]).int()
    chosen = SelectedDrafts(torch.full_like(limits, 77), torch.zeros(3, requests, width).long())
    proposed, tallies = torch.full((width, 20), 77), torch.ones(8, 2)
    kernels.select_drafts(offers, limits, costs, torch.tensor(budget), chosen, proposed)
    emitted = torch.randint(2, (requests, width + 3))[:, 2:]
    kernels.tally_drafts(offers, emitted, torch.randint(width + 2, (requests,)), tallies)
    assert chosen.counts.sum() == min(budget, proposed.sum())
    return offers.ancestors, chosen.counts, chosen.drafts, proposed, tallies


@pytest.mark.parametrize("budget", [0, 1, 11, 999])
@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 1, 8), (6, 2, 5), (2, 2, 63)])
def test_selecting_and_tallying_match_their_references(monkeypatch, shape, budget):
    monkeypatch.setattr(selection, "_BLOCK", 32)
    torch.testing.assert_close(step(TRITON, *shape, budget), step(REFERENCE, *shape, budget))
