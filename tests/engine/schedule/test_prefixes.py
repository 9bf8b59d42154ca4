import pytest
import torch

from batchspec.drafters.suffix import SuffixDrafter
from batchspec.engine.schedule import prefixes
from batchspec.engine.schedule.scheduler import Scheduler
from batchspec_kernels import TRITON
from harness import decoder_of, make_loop, request, run
from tiny_models import DEVICE, make_model


def decoding_step(prompts):
    """The first plan in which every request decodes, and the prompts of its groups."""
    target = decoder_of(make_model(max_position_embeddings=8192, num_hidden_layers=1))
    sizes = {"max_requests": 128, "kv_cache_tokens": 2**16, "step_tokens": 2**16, "graphs": False}
    scheduler = Scheduler(make_loop(target, share_prefixes=True, **sizes).limits)
    for prompt in prompts:
        scheduler.add(request(prompt, 9))
    for running in scheduler.plan(0).scheduled:
        scheduler.record(running, [0], 0)
    plan = scheduler.plan(0)
    assert len(plan.decoding) == len(prompts)
    for first, size, tokens in plan.groups:
        members = plan.decoding[first : first + size]
        assert len({tuple(running.request.prompt[:tokens]) for running in members}) == 1
    return sorted((size, tokens) for _, size, tokens in plan.groups)


def test_each_request_joins_the_group_that_saves_it_most():
    rubric = [1] * 1000
    judged = [rubric + [2 + row // 2] * 300 for row in range(40)]  # Pairs share 300 tokens more.
    samples = [rubric + [50 + row % 2] * 3000 for row in range(32)]
    alone = [[60 + row] * 500 for row in range(3)]
    assert decoding_step(alone + judged + samples) == [(16, 3968), (16, 3968), (40, 960)]


@pytest.mark.parametrize(("requests", "tokens"), [(100, 200), (4, 4000)])
def test_a_short_prefix_or_a_lone_small_group_is_not_worth_a_pass(requests, tokens):
    assert decoding_step([[1] * tokens + [2 + row] for row in range(requests)]) == []


@pytest.mark.parametrize("drafts", [0, 2] if DEVICE == "cuda" else [1])
def test_sharing_leaves_the_text_alone(monkeypatch, drafts):
    for name, value in {"_LEAST_PAGES": 4, "_LONGEST_WEIGHT": 0, "_LAUNCH_KEYS": 0}.items():
        monkeypatch.setattr(prefixes, name, value)
    on_gpu = DEVICE == "cuda"
    model, dtype = make_model(num_hidden_layers=1), torch.bfloat16 if on_gpu else torch.float32

    def requests():
        stems = [list(range(70)), [5, 6] * 4, list(range(70)), [7, 8] * 33, [7, 8] * 34]
        limits = [2, 3, 3, 3, 2] if not on_gpu else [20, 30, 40, 30, 90]
        return [
            request(s, n, (0.7, 0, 1, 0), row)
            for row, (s, n) in enumerate(zip(stems, limits, strict=True))
        ]

    expected = run(make_loop(decoder_of(model, dtype)), requests())
    target = decoder_of(model, dtype, TRITON)
    drafter = SuffixDrafter(drafts, TRITON, target.device) if drafts else None
    loop = make_loop(target, drafter, share_prefixes=True, overlap=True, step_tokens=256)
    assert run(loop, requests()) == expected
    assert any(stage == "_forward_shared" for stage, _ in loop._runner._compiled)
