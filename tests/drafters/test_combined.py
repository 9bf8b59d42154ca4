"""How a head and lookup confirm or dispute each other's drafts."""

from types import SimpleNamespace

import pytest
import torch

from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.protocol import DrafterNeeds
from batchspec.drafters.step import Accepted, Drafts
from batchspec.engine.worker.selection import DraftSelector
from batchspec_kernels import REFERENCE


def scripted(tokens, parents=None):
    """It proposes these tokens, of which 0 is no draft, and trusts each of them by half."""
    tokens = torch.as_tensor(tokens)
    parents = torch.arange(-1, tokens.shape[1] - 1) if parents is None else torch.tensor(parents)
    drafts = Drafts(tokens, parents.expand_as(tokens), -(tokens == 0).long())
    return SimpleNamespace(
        max_drafts=tokens.shape[1],
        depths=(1,),
        branches=False,
        needs=DrafterNeeds(),
        priors=torch.tensor([0.5]),
        propose=lambda *_: drafts,
    )


@pytest.mark.parametrize(
    ("head", "parents", "depth", "of_head", "of_lookup"),
    [
        ([1, 2], None, 1, "++  ", "++= "),  # Lookup goes on where the head ends.
        ([1, 9, 3], None, 1, "+-= ", "+-= "),  # Equal tokens after a fork confirm nothing.
        ([1, 2, 3, 4], None, 1, "+++=", "+++ "),
        ([0, 0], None, 1, "    ", "=== "),
        ([1, 2, 3], [-1, -1, 1], 1, "+== ", "+== "),  # A tree's 2 is a sibling of its 1.
        ([1, 2], None, 0, "    ", "=== "),
    ],
)
def test_a_shared_draft_starts_likelier_and_a_disputed_one_less_so(
    head, parents, depth, of_head, of_lookup
):
    both = CombinedDrafter(scripted([head], parents), scripted([[1, 2, 3, 0]]))
    buckets = both.propose(None, torch.tensor([0]), torch.tensor([4]), depth).buckets
    signs = ["=+-"[int((prior - 0.5).sign())] for prior in both.priors] + [" "]
    assert ["".join(signs[b] for b in row) for row in buckets.tolist()] == [of_head, of_lookup]


def test_the_budget_learns_to_verify_the_drafts_that_both_propose():
    generator, requests = torch.Generator().manual_seed(0), 64
    truth, limits = torch.ones(requests, 2, dtype=torch.int64), torch.ones(requests).long()
    selector, right = None, []
    for _ in range(40):
        # Each proposer is right half of the time, and they are never wrong alike.
        wrong = torch.rand(2, requests, 1, generator=generator) < 0.5
        both = CombinedDrafter(scripted(1 + wrong[0]), scripted(1 + 2 * wrong[1]))
        selector = selector or DraftSelector(requests, 1, both.priors, REFERENCE, 2)
        selector.offer(both.propose(None, torch.arange(requests), limits, 1))
        selector.select(limits, torch.tensor(6))
        right += (selector.chosen.drafts[0, selector.chosen.counts > 0, 0] == 1).tolist()
        selector.learn(Accepted(truth, limits, truth, limits.bool()))
    assert len(right) == 240 and all(right)
    assert selector.accept_probs[2:].tolist() == pytest.approx([1, 1, 1 / 3, 1 / 3], abs=0.04)
