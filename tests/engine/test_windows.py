"""Sliding windows that free their pages, and contexts that cross attention's KV split."""

import random
from functools import cache

import pytest
import torch

from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec_kernels.attention.plan import KV_SPLIT_SIZE
from harness import GREEDY, decoder_of, head_drafter, make_loop, request, run
from tiny_models import DEVICE, make_model, reference_greedy

VOCAB = 24
CHAIN_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
LAYERS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
MODELS = {
    "gemma3": ("gemma3_text", {"sliding_window": 40, "layer_types": LAYERS[:5], "head_dim": 256}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 1, 0, 1, 0], "pad_token_id": 0}),
    "mistral": ("mistral", {"sliding_window": 40}),
}
HEADS = {
    "eagle": ("eagle3-speculators", {"tokens": 3, "suffix": True}),
    "eagle tree": ("eagle31", {"top_k": 3}),
    "glide": ("glide-2-layers", {"tokens": 2}),
    "dflash": ("dflash-zlab", {}),
}


@cache
def source(name):
    family, settings = MODELS[name]
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": 5, "max_position_embeddings": 2048}
    return make_model(family, **sizes | settings)


@cache
def target(name, dtype):
    return decoder_of(source(name), dtype)


def workload(stem_length, count=5, tokens=36):
    """The prompts share prefixes that end before, at and after the split, or far before."""
    rng = random.Random(0)
    stem = rng.choices(range(VOCAB), k=stem_length + 30)
    lengths = [stem_length + extra for extra in (-20, 0, 30, -20)] + [70]
    settings = [GREEDY, (0.8, 0, 0.9, 0)]
    return [
        request(stem[:length] + [row] * row, tokens, settings[row % 2], row)
        for row, length in enumerate(lengths[:count])
    ]


@cache
def alone(name, dtype, stem_length):
    """Each request gets a cache of its own that never fills, so it shares and frees nothing."""
    loop = make_loop(target(name, dtype), max_requests=1, step_tokens=2048)
    outputs = []
    for item in workload(stem_length):
        outputs += run(loop, [item])
        loop.scheduler.cache.pool.forget_prefixes()
    return outputs


@pytest.mark.parametrize("name", ["gemma3", "smollm3"])
def test_greedy_output_equals_transformers_across_the_kv_split(name):
    (item,) = workload(KV_SPLIT_SIZE + 16, count=1, tokens=10)
    model = target(name, torch.float32)
    loop = make_loop(model, ModelDrafter(TreeShape.chain(3), model, VOCAB), step_tokens=300)
    assert run(loop, [item]) == [reference_greedy(source(name), item.prompt, 10)]
    assert item.acceptance().steps == 4


@pytest.mark.parametrize("drafter", ["none", "suffix", "self"])
@pytest.mark.parametrize("name", MODELS)
def test_sharing_and_drafts_change_no_token_across_the_kv_split(name, drafter):
    model = target(name, CHAIN_DTYPE)
    drafters = {
        "none": lambda: None,
        "suffix": lambda: SuffixDrafter(9, model.kernels, model.device),
        "self": lambda: ModelDrafter(TreeShape.chain(3), model, VOCAB),
    }
    loop = make_loop(model, drafters[drafter](), overlap=True, step_tokens=200)
    requests = workload(KV_SPLIT_SIZE)
    assert run(loop, requests) == alone(name, CHAIN_DTYPE, KV_SPLIT_SIZE)
    if drafter == "self":
        assert all(item.acceptance().steps == 10 for item in requests)


@pytest.mark.parametrize(
    ("name", "head"),
    [*(("gemma3", head) for head in HEADS), ("smollm3", "glide"), ("mistral", "glide")],
)
def test_no_head_changes_a_token_through_preemption(tmp_path, name, head):
    dtype = torch.float32 if "tree" in head else CHAIN_DTYPE
    model, (layout, options) = target(name, dtype), HEADS[head]
    drafter = head_drafter(tmp_path, layout, source(name), model, **options)
    requests = [request([row] * 30, 70, (0.8, 0, 0.9, 0), row) for row in range(4)]
    expected = run(
        make_loop(model), [request(r.prompt, 70, r.settings, r.prompt[0]) for r in requests]
    )
    loop = make_loop(model, drafter, overlap=True, kv_cache_tokens=176, step_tokens=23)
    assert run(loop, requests) == expected
    assert loop.scheduler.preemptions > 0


def test_a_request_can_be_longer_than_the_cache_if_every_layer_slides():
    loop = make_loop(target("mistral", CHAIN_DTYPE), kv_cache_tokens=128, step_tokens=50)
    expected = alone("mistral", CHAIN_DTYPE, KV_SPLIT_SIZE)
    assert run(loop, workload(KV_SPLIT_SIZE, count=2)) == expected[:2]


@pytest.mark.parametrize("name", ["gemma3", "smollm3"])
def test_a_later_turn_prefills_only_what_is_new(monkeypatch, name):
    def turns(loop):
        run(loop, [first := request(range(20), 90, (0.8, 0, 1, 0))])
        return request([*first.prompt, *first.output, 1, 2, 3], 12)

    model = target(name, CHAIN_DTYPE)
    loop = make_loop(model, SuffixDrafter(3, model.kernels, model.device), overlap=True)
    second, plans, plan = turns(loop), [], loop.scheduler.plan
    monkeypatch.setattr(loop.scheduler, "plan", lambda *a: plans.append(plan(*a)) or plans[-1])
    assert run(loop, [second]) == run(make_loop(model), [request(second.prompt, 12)])
    assert plans[0].chunks == [113 - 96]
