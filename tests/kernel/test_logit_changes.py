"""Penalties, masks and log-probabilities."""

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.sampling.penalties import MAX_LOGIT_BIASES, Histories, PenaltyTables

VOCAB = 9001  # more than two blocks, and no whole number of mask words


def test_penalties_match_their_reference(dtype):
    entries = torch.tensor([0, 3, 1536, 7])
    penalties = PenaltyTables(
        active=torch.tensor([1, 1, 1, 0]).int(),
        rates=torch.tensor([[1.3, 0, 0], [1, 0.5, 0.01], [0.7, -1, 2], [2, 2, 2]]),
        sizes=torch.tensor([[700, 0, 0], [5, 1202, 0], [600, 0, 0], [1, 0, 0]]).int(),
        ids=torch.stack([torch.randperm(VOCAB)[:MAX_LOGIT_BIASES] for _ in range(4)]).int(),
        biases=torch.randn(4, 2, MAX_LOGIT_BIASES),
    )
    penalties.sizes[:, 2] = entries
    penalties.biases[1, 0, 0] = -torch.inf
    known = torch.randint(0, 40, (4, 1300)).int() * 230
    known[2, 590:620] = penalties.ids[2, :30]
    # Each request has a root and three drafts: a chain, or two children and a grandchild.
    ancestors = torch.tensor([0, 1, 3, 7] * 2 + [0, 1, 2, 5] * 2)
    histories = Histories(
        known, torch.tensor([700, 1200, 1300, 9]), torch.randint(0, 3, (16,)) * 230, ancestors
    )
    req_indices, batch_indices = torch.arange(4).repeat_interleave(4), torch.arange(16)
    positions = histories.lengths[req_indices] + batch_indices % 4
    arguments = (
        torch.randn(16, VOCAB + 7).to(dtype)[:, :VOCAB],
        req_indices,
        batch_indices,
        positions,
    )
    ours, reference = (k.penalize(*arguments, histories, penalties) for k in (TRITON, REFERENCE))
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=1e-5)
    assert ours[4:8].isinf().any(1).tolist() == [True, True, False, False]
    assert not ours[12:].any()


def test_the_last_draft_of_the_widest_chain_counts_them_all():
    one = torch.ones(1).int()
    table = torch.zeros(1, MAX_LOGIT_BIASES).int(), torch.zeros(1, 2, MAX_LOGIT_BIASES)
    penalties = PenaltyTables(
        one, torch.tensor([[1.0, 0, 1]]), torch.tensor([[1, 0, 0]]).int(), *table
    )
    ancestors = torch.tensor([(1 << drafts) - 1 for drafts in range(64)])
    histories = Histories(one[None], one.long(), torch.full((64,), 5), ancestors)
    node = (torch.tensor([0]), torch.tensor([63]), torch.tensor([64]))
    for kernels in (TRITON, REFERENCE):
        out = kernels.penalize(torch.zeros(1, 8), *node, histories, penalties)
        assert out.tolist() == [[0, 0, 0, 0, 0, -63, 0, 0]]


def test_masks_match_their_reference(dtype):
    logits = torch.randn(3, VOCAB + 7).to(dtype)
    masks = torch.randint(-(2**31), 2**31, (3, VOCAB // 32 + 3)).int()
    ours, reference = logits.clone(), logits.clone()
    for kernels, out in ((TRITON, ours), (REFERENCE, reference)):
        kernels.mask_logits(out[:, :VOCAB], masks, torch.tensor([1, 0, 1]).int())
    assert torch.equal(ours, reference)
    assert torch.equal(ours[1], logits[1])
    assert ours[0, :32].isfinite().tolist() == [bool(int(masks[0, 0]) >> t & 1) for t in range(32)]


@pytest.mark.parametrize(("vocab", "top"), [(VOCAB, 0), (VOCAB, 12), (24, 24)])
def test_logprobs_match_their_reference_ties_included(dtype, vocab, top):
    logits = (3 * torch.randn(3, vocab)).round().to(dtype)
    logits[0, 5::4096] = 20  # in one lane
    results = []
    for kernels in (TRITON, REFERENCE):
        ids, logprobs = torch.zeros(3, 32).int(), torch.zeros(3, 32)
        results.append(
            (kernels.top_logprobs(logits, ids[:, :top], logprobs[:, :top]), ids, logprobs)
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
    expected = logits.float().log_softmax(1).topk(top).values
    torch.testing.assert_close(results[0][2][:, :top], expected, atol=1e-5, rtol=1e-5)


def test_filters_cope_with_fewer_allowed_tokens_than_they_would_keep(dtype):
    logits = torch.full((6, VOCAB), -torch.inf).to(dtype)
    logits[:3, [7, 4103, 9000]] = torch.randn(3, 3).to(dtype)
    settings = torch.tensor([[1.0, 50, 0.9, 0], [1.0, 2, 1, 0.01], [0, 0, 1, 0]])
    arguments = (logits, torch.arange(6) % 3, torch.arange(6), torch.arange(3), settings)
    ours = TRITON.sample(*arguments).tolist()
    assert ours == REFERENCE.sample(*arguments).tolist()
    assert set(ours[:3]) <= {7, 4103, 9000}
    assert ours[3:] == [-1] * 3
