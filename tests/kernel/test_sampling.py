import pytest
import torch
from scipy import stats

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.sampling.noise import gumbel_ref
from batchspec_kernels.sampling.sample import NO_TOKEN
from tiny_models import DEVICE

SETTINGS = [  # temperature, top-k, top-p, min-p
    (0, 0, 1, 0),
    (0, 5, 0.5, 0.1),
    (1, 0, 1, 0),
    (0.7, 1, 1, 0),
    (3, 20, 1, 0),
    (5, 300, 1, 0),
    (9, 4500, 1, 0),
    (2, 10**6, 1, 0),
    (1.5, 0, 0.3, 0),
    (1, 0, 1e-9, 0),
    (3, 0, 1, 0.2),
    (3, 0, 1, 1),
    (2, 50, 0.8, 0.05),
]


def noise(logits, settings):
    nodes = torch.arange(len(logits))
    keys = torch.tensor([(-1) ** i * (0x1234567 << 33 | 77 * i) for i in range(len(settings))])
    return nodes % len(settings), 3 * nodes, keys, torch.tensor(settings).float()


def sample(kernels, logits, settings):
    return kernels.sample(logits, *noise(logits, settings))


@pytest.mark.parametrize("vocab", [50, 9001] + [151936] * (DEVICE == "cuda"))
def test_sample_matches_its_reference(dtype, vocab):
    nodes = len(SETTINGS) * (40 if DEVICE == "cuda" else 2)
    logits = (3 * torch.randn(nodes, vocab + 7)).to(dtype)[:, :vocab]
    logits[:, 3] = -torch.inf
    assert sample(TRITON, logits, SETTINGS).tolist() == sample(REFERENCE, logits, SETTINGS).tolist()


@pytest.mark.parametrize(("vocab", "mapped"), [(3, False), (50, True), (9001, True), (9001, False)])
def test_ranked_drafts_match_their_reference_and_start_with_the_targets_sample(
    dtype, vocab, mapped
):
    nodes = len(SETTINGS) * (10 if DEVICE == "cuda" else 1)
    logits = (3 * torch.randn(nodes, vocab + 7)).to(dtype)[:, :vocab]
    ids = torch.randperm(2 * vocab)[:vocab].sort().values if mapped else torch.arange(vocab)
    arguments = (logits, ids.int() if mapped else None, *noise(logits, SETTINGS), 5)
    tokens, logprobs = TRITON.rank_drafts(*arguments)
    ref_tokens, ref_logprobs = REFERENCE.rank_drafts(*arguments)
    assert tokens.tolist() == ref_tokens.tolist()
    torch.testing.assert_close(logprobs, ref_logprobs, atol=1e-3, rtol=1e-4)
    whole = logits.new_full((nodes, 2 * vocab), -torch.inf).index_copy_(1, ids, logits)
    assert tokens[:, 0].tolist() == sample(REFERENCE, whole, SETTINGS).tolist()


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_greedy_drafts_are_the_top_tokens_with_their_probabilities(kernels):
    logits = torch.randn(2, 70)
    tokens, logprobs = kernels.rank_drafts(logits, None, *noise(logits, SETTINGS[:1]), 4)
    expected = logits.log_softmax(1).topk(4)
    assert tokens.tolist() == expected.indices.tolist()
    torch.testing.assert_close(logprobs, expected.values)


def test_top_k_is_exact_when_the_best_tokens_share_a_lane():
    logits = torch.randn(24, 3 * 4096)
    logits[:, [5, 4101, 8197, 9, 4105]] = torch.tensor([9.0, 8.0, 7.0, 6.0, 6.0])
    settings = [(100, k, 1, 0) for k in (2, 3, 4)]
    tokens = sample(TRITON, logits, settings)
    assert tokens.tolist() == sample(REFERENCE, logits, settings).tolist()
    assert set(tokens[0::3].tolist()) == {5, 4101}


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_greedy_ties_go_to_the_lowest_id(kernels):
    logits = torch.zeros(1, 9000)
    logits[0, [8000, 4100, 70]] = 1
    assert sample(kernels, logits, SETTINGS[:1]).tolist() == [70]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_overflowed_logits_give_no_token(kernels, poison):
    logits = torch.randn(len(SETTINGS), 50)
    logits[:, 7] = poison
    assert set(sample(kernels, logits, SETTINGS).tolist()) == {NO_TOKEN}
    tokens, logprobs = kernels.rank_drafts(logits, None, *noise(logits, SETTINGS), 2)
    assert not tokens.any() and (logprobs == -torch.inf).all()


@pytest.mark.parametrize("axis", ["key", "position", "token"])
def test_noise_is_gumbel_and_uncorrelated_along_each_axis(axis):
    fixed = {"key": torch.tensor(5), "position": torch.tensor(9), "token": torch.tensor(2)}
    noise = gumbel_ref(**fixed | {axis: torch.arange(200_000)}).cpu().numpy()
    assert stats.kstest(noise, "gumbel_r").pvalue > 0.001
    assert stats.pearsonr(noise[1:], noise[:-1]).pvalue > 0.001


def test_keys_that_differ_only_in_their_high_half_get_unrelated_noise():
    keys = torch.arange(50_000) << 32 | 5
    noise = gumbel_ref(keys, torch.tensor(9), torch.tensor(2)).cpu().numpy()
    assert stats.kstest(noise, "gumbel_r").pvalue > 0.001


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_the_unluckiest_noise_does_not_rule_a_token_out(kernels):
    # Found by search: one hash in 30 million is so large that its uniform value rounds to 1.
    key, zero, token = torch.tensor([48992483]), torch.tensor([0]), 7
    assert -2.82 < gumbel_ref(key, zero, torch.tensor(token)).item() < -2.81
    logits = torch.zeros(1, 50)
    logits[0, token] = 30
    settings = torch.tensor([[1.0, 0, 1, 0]])
    assert kernels.sample(logits, zero, zero, key, settings).tolist() == [token]
