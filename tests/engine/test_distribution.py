"""Sampled text follows the target's exact distribution, whatever the drafter believes."""

from collections import Counter
from itertools import product

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.tree.shape import TreeShape
from harness import decoder_of, make_loop, request, run
from tiny_models import make_model

VOCAB, LENGTH, PROMPT = 8, 3, [3, 1, 4]
SHAPE = {"vocab_size": VOCAB, "num_hidden_layers": 1, "initializer_range": 0.1}


def exact_distribution(model, temperature, top_k, top_p, min_p):
    """The probability of each possible output, by transformers' own filters."""
    outputs = torch.tensor(list(product(range(VOCAB), repeat=LENGTH)))
    ids = torch.cat([torch.tensor(PROMPT).expand(len(outputs), -1), outputs], dim=1)
    with torch.no_grad():
        request_logprobs = (
            model(ids).logits[:, -LENGTH - 1 : -1].flatten(0, 1).double() / temperature
        )
    for warper in (
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        request_logprobs = warper(ids, request_logprobs)
    chances = request_logprobs.softmax(1).gather(1, outputs.view(-1, 1)).view(-1, LENGTH).prod(1)
    return dict(zip(map(tuple, outputs.tolist()), chances.tolist(), strict=True))


@pytest.mark.parametrize(
    ("settings", "samples"),
    [((0.7, 0, 0.9, 0.0), 20_000), ((1.0, 0, 1.0, 0.0), 4000), ((1.4, 4, 0.85, 0.3), 4000)],
)
def test_frequencies_pass_a_chi_square_test(settings, samples):
    model = make_model(**SHAPE)
    drafter = ModelDrafter(TreeShape.chain(1), decoder_of(make_model(seed=1, **SHAPE)), VOCAB)
    loop = make_loop(decoder_of(model), drafter, max_requests=256, step_tokens=1024)
    requests = [request(PROMPT, LENGTH, settings, row) for row in range(samples)]
    seen = Counter(map(tuple, run(loop, requests)))
    assert {item.acceptance().histogram for item in requests} == {(1,), (0, 1)}

    exact = exact_distribution(model, *settings)
    assert all(exact[output] > 0 for output in seen)
    common = [output for output, chance in exact.items() if chance * samples >= 5]
    observed, expected = [seen[o] for o in common], [exact[o] * samples for o in common]
    if (rest := samples - sum(expected)) > 1e-6:
        observed, expected = [*observed, samples - sum(observed)], [*expected, rest]
    assert len(common) > 10
    assert stats.chisquare(observed, expected).pvalue > 0.001
