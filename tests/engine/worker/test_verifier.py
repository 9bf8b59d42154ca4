"""What the verifier does around its kernels: sampling in parts, and what it tells a drafter."""

import pytest

from batchspec.engine.request import Penalties
from batchspec.engine.worker import verifier
from harness import RandomDrafter, decoder_of, make_loop, request, run
from tiny_models import make_model

VOCAB = 24


@pytest.fixture(scope="module")
def target():
    return decoder_of(make_model(vocab_size=VOCAB, num_hidden_layers=1))


@pytest.mark.parametrize("penalties", [None, Penalties(repetition=1.4)], ids=["plain", "extra"])
def test_a_step_too_large_to_sample_at_once_gives_the_same_tokens(monkeypatch, target, penalties):
    def tokens():
        requests = [request([3] * (1 + row % 3), 3, (2.0, 0, 1, 0), row) for row in range(40)]
        for item in requests:
            item.penalties = penalties
        return run(make_loop(target, max_requests=40), requests)

    expected = tokens()
    monkeypatch.setattr(verifier, "PART_ROWS", 32)
    assert tokens() == expected


def test_a_drafter_is_told_which_step_gave_a_request_its_first_token(target):
    drafter, steps = RandomDrafter(2, VOCAB), []
    loop = make_loop(target, drafter, graphs=False, step_tokens=16)

    def observe(context, batch, accepted):
        steps.append((bool(accepted.counts[0]), bool(accepted.first[0])))

    drafter.observe = observe
    run(loop, [request(range(20), 6)])
    assert steps[:3] == [(False, False), (True, True), (True, False)]
    assert not any(first for _, first in steps[3:])
