"""Nothing about how a job is run changes its tokens. On a GPU, chains are checked in bf16."""

import random
from functools import cache

import pytest
import torch

from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec_kernels import TRITON
from harness import (
    GREEDY,
    RandomDrafter,
    TreeOracle,
    decoder_of,
    head_drafter,
    make_loop,
    request,
    run,
)
from tiny_models import DEVICE, make_model

VOCAB = 24  # small, so that weak drafters are sometimes right and EOS comes up
CHAIN_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
SETTINGS = [GREEDY, (0.7, 0, 1, 0), (1.0, 5, 1, 0), (1.3, 0, 0.8, 0), (0.9, 12, 0.9, 0.05)]
DRAFTERS = ["none", "suffix", "model", "perfect", "random", "tree", "model tree"]
HEADS = {
    "eagle": ("eagle3-speculators", {"tokens": 4}),
    "eagle and suffix": ("eagle1-safeailab", {"suffix": True}),
    "eagle tree": ("eagle31", {"top_k": 3}),
    "glide": ("glide-2-layers", {"tokens": 2}),
    "glide tree and suffix": ("glide", {"top_k": 4, "tokens": 5, "suffix": True}),
    "dflash": ("dflash-zlab", {}),
    "dspark and suffix": ("dspark-deepspec", {"tokens": 3, "suffix": True}),
}


@cache
def model(dtype, seed=0, kernels=None):
    return decoder_of(make_model(seed=seed, vocab_size=VOCAB), dtype, kernels)


def dtype_for(name):
    return torch.float32 if "tree" in name else CHAIN_DTYPE


def workload(seed, count=14, longest=60):
    """Prompts that often share a prefix or are equal, with every kind of sampling and ending."""
    rng = random.Random(seed)
    stem = rng.choices(range(VOCAB), k=48)
    prompts = [
        stem[: rng.choice([1, 16, 32, 40])] + rng.choices(range(VOCAB), k=rng.choice([0, 0, 5, 50]))
        for _ in range(count)
    ]
    return [
        request(
            prompt, rng.randint(1, longest), rng.choice(SETTINGS), row, rng.choice([(), (), (1, 2)])
        )
        for row, prompt in enumerate(prompts)
    ]


@cache
def reference(seed, dtype):
    requests = workload(seed)
    run(make_loop(model(dtype), max_requests=1, overlap=False), requests)
    return requests


def make_drafter(name, max_drafts, target, finished):
    return {
        "none": lambda: None,
        "suffix": lambda: SuffixDrafter(max_drafts, target.kernels, target.device),
        "model": lambda: ModelDrafter(
            TreeShape.chain(max_drafts), model(target.dtype, seed=1), VOCAB
        ),
        "perfect": lambda: ModelDrafter(TreeShape.chain(max_drafts), target, VOCAB),
        "model tree": lambda: ModelDrafter(TreeShape(9, 3, 4), model(target.dtype, seed=1), VOCAB),
        "random": lambda: RandomDrafter(max_drafts, VOCAB),
        "tree": lambda: TreeOracle(finished, VOCAB),
    }[name]()


def outcomes(requests):
    return [(item.output, item.finish_reason) for item in requests]


def accepted(item):
    return sum(kept * steps for kept, steps in enumerate(item.acceptance().histogram))


@pytest.mark.parametrize("case", range(8) if DEVICE == "cuda" else [0, 3, 5, 6])
@pytest.mark.parametrize("name", DRAFTERS)
def test_tokens_do_not_depend_on_how_the_job_runs(name, case):
    rng = random.Random(f"{name} {case}")
    dtype = dtype_for(name)
    expected, requests = reference(case % 3, dtype), workload(case % 3)
    fixed, overlap, cramped = (bool(case >> bit & 1) for bit in range(3))
    loop = make_loop(
        model(dtype),
        make_drafter(name, rng.choice([1, 2, 4, 7, 18]), model(dtype), expected),
        fixed,
        overlap=overlap,
        max_requests=rng.choice([6, 16] if cramped else [2, 3, 16]),
        kv_cache_tokens=160 if cramped else 4096,
        step_tokens=rng.choice([3, 16, 23, 512]),
        graphs=DEVICE == "cuda" and rng.random() < 0.8,
    )
    rng.shuffle(order := list(requests))
    run(loop, order)
    assert outcomes(requests) == outcomes(expected)
    for item in requests:
        assert item.acceptance().steps + accepted(item) == len(item.output)
    if fixed and name != "none":
        assert sum(map(accepted, requests)) > 0


def crowded():
    """The last three start together, and outgrow a cache of 160 tokens whatever they write."""
    return workload(4, 8, 50) + [request([row] * 5, 64, SETTINGS[1], row) for row in (8, 9, 10)]


@cache
def deep(dtype):
    """A target with enough layers for any head, and its tokens."""
    source = make_model(vocab_size=VOCAB, num_hidden_layers=8)
    run(make_loop(target := decoder_of(source, dtype)), requests := crowded())
    return source, target, outcomes(requests)


@pytest.mark.parametrize(
    ("name", "fixed"),
    [(name, fixed) for name in HEADS for fixed in (False, True) if fixed or "suffix" in name],
)
def test_no_head_changes_a_token_through_preemption_and_chunked_prefill(tmp_path, name, fixed):
    (source, target, expected), (layout, options) = deep(dtype_for(name)), HEADS[name]
    drafter = head_drafter(tmp_path, layout, source, target, **options)
    loop = make_loop(target, drafter, fixed, overlap=True, kv_cache_tokens=160, step_tokens=23)
    run(loop, requests := crowded())
    assert outcomes(requests) == expected
    assert loop.scheduler.preemptions > 0
    assert not fixed or sum(map(accepted, requests)) > 0


def long_requests():
    return [request([3 + row] * 5, 90, SETTINGS[row % 5], row) for row in range(6)]


@cache
def long_reference(dtype):
    run(make_loop(model(dtype)), requests := long_requests())
    return requests


@pytest.mark.parametrize("overlap", [False, True] if DEVICE == "cuda" else [True])
@pytest.mark.parametrize("name", DRAFTERS)
def test_preemption_changes_no_token(name, overlap):
    target, expected = model(dtype_for(name)), long_reference(dtype_for(name))
    loop = make_loop(
        target, make_drafter(name, 3, target, expected), overlap=overlap, kv_cache_tokens=192
    )
    assert run(loop, long_requests()) == [item.output for item in expected]
    assert loop.scheduler.preemptions > 0


@pytest.mark.parametrize(("overlap", "window"), [(False, None), (True, None), (True, 8)])
def test_the_target_drafting_for_itself_is_always_accepted(overlap, window):
    """A miswired drafter still gives the right text; only its acceptance shows the fault."""
    target = decoder_of(make_model("mistral", vocab_size=VOCAB, sliding_window=window), CHAIN_DTYPE)
    loop = make_loop(
        target, ModelDrafter(TreeShape.chain(4), target, VOCAB), overlap=overlap, step_tokens=23
    )
    requests = workload(5)
    for item in requests:
        item.stop_ids = frozenset()
    run(loop, requests)
    for item in requests:
        assert item.acceptance().drafted == accepted(item)
        assert item.acceptance().steps == 1 + (len(item.output) + 3) // 5


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU every test here runs the Triton kernels")
@pytest.mark.parametrize("name", ["suffix", "tree"])
def test_the_triton_kernels_give_the_references_tokens(name):
    expected, requests = workload(1, 2, 12), workload(1, 2, 12)
    run(make_loop(model(torch.float32)), expected)
    target = model(torch.float32, kernels=TRITON)
    run(make_loop(target, make_drafter(name, 2, target, expected), max_requests=2), requests)
    assert outcomes(requests) == outcomes(expected)
