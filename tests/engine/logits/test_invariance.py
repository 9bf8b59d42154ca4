"""Penalties, grammars and scores under every drafter. On a GPU, chains are checked in bf16."""

import random
from functools import cache

import pytest
import torch

from batchspec.core.options import LogprobsConfig
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.engine.logits.grammars import Grammars
from batchspec.engine.request import Penalties
from batchspec.engine.request_logprobs import RequestLogprobs
from harness import GREEDY, TreeOracle, decoder_of, head_drafter, make_loop, request, run
from tiny_models import DEVICE, END_OF_TURN, EOS, VOCAB, make_model, make_tokenizer

CHAIN_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
ENDS = (EOS, END_OF_TURN)
ADJUSTMENTS = [
    None,
    Penalties(repetition=1.4),
    Penalties(presence=-3.0, frequency=0.4, biases=((40, 6.0), (41, 6.0))),
    Penalties(min_tokens=11, biases=((EOS, 7.0), (50, 5.0))),
]
STRUCTURES = [
    None,
    ("regex", "([a-c]{3} )+"),
    ("json_schema", '{"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 5}'),
]
HEADS = {
    "eagle": ("eagle3-speculators", {"tokens": 3, "suffix": True}),
    "glide": ("glide", {"tokens": 2}),
    "dflash": ("dflash-zlab", {}),
}
DRAFTERS = ["none", "suffix", "perfect", "oracle tree", "model tree", *HEADS]


@cache
def grammars():
    return Grammars(make_tokenizer(), VOCAB, ENDS)


def workload():
    """Every pairing of extras, plain requests among them, on prompts that share pages.

    The last three start together, and outgrow a cache of 160 tokens whatever they write.
    """
    rng, requests = random.Random(0), []
    stem = rng.choices(range(3, VOCAB), k=40)
    for row in range(15):
        prompt = stem[: rng.choice([1, 20, 40])] + rng.choices(stem, k=rng.choice([0, 9]))
        prompt, cap = (prompt, 24) if row < 12 else (stem[row : row + 5], 64)
        item = request(prompt, cap, rng.choice([GREEDY, (0.8, 20, 0.9, 0)]), row, ENDS * (row < 12))
        item.penalties = ADJUSTMENTS[row % 4]
        structure = STRUCTURES[row % 3] if row < 12 else ("regex", "[ab]{70}")
        if structure and row % 4 != 3:
            item.grammar = grammars().grammar_states(*structure)()
        if row % 5:
            wanted = LogprobsConfig(
                logprobs=True, top_logprobs=row % 2 * row, prompt_logprobs=row > 4
            )
            item.logprobs = RequestLogprobs(wanted)
        requests.append(item)
    return requests


@cache
def reference(dtype):
    source = make_model(num_hidden_layers=8)
    run(make_loop(target := decoder_of(source, dtype), max_requests=1), requests := workload())
    return source, target, requests


def request_logprobs(item):
    """(The numbers, the ids.)"""
    if item.logprobs is None:
        return [], []
    count = len(item.output)
    ids, top = item.logprobs.top(count) if item.logprobs.config.top_logprobs else ([], [])
    return [
        *item.logprobs.prompt,
        *item.logprobs.chosen(count),
        *(x for row in top for x in row),
    ], ids


@pytest.mark.parametrize(
    ("name", "fixed"), [(name, True) for name in DRAFTERS] + [("suffix", False)]
)
def test_no_drafter_batch_or_preemption_changes_tokens_or_scores(tmp_path, name, fixed):
    dtype = torch.float32 if "tree" in name else CHAIN_DTYPE
    source, target, expected = reference(dtype)
    if name in HEADS:
        drafter = head_drafter(tmp_path, HEADS[name][0], source, target, **HEADS[name][1])
    else:
        drafter = {
            "none": lambda: None,
            "suffix": lambda: SuffixDrafter(5, target.kernels, target.device),
            "perfect": lambda: ModelDrafter(TreeShape.chain(3), target, VOCAB),
            "oracle tree": lambda: TreeOracle(expected, VOCAB),
            "model tree": lambda: ModelDrafter(TreeShape(6, 2, 3), target, VOCAB),
        }[name]()
    loop = make_loop(target, drafter, fixed, overlap=True, kv_cache_tokens=160, step_tokens=23)
    run(loop, requests := workload())
    assert loop.scheduler.preemptions > 0
    for item, alone in zip(requests, expected, strict=True):
        assert (item.output, item.finish_reason) == (alone.output, alone.finish_reason)
        assert item.error is None
        if dtype == torch.bfloat16:
            assert request_logprobs(item) == request_logprobs(alone)
        else:
            assert request_logprobs(item)[0] == pytest.approx(request_logprobs(alone)[0], abs=5e-3)
    if fixed and name in ("suffix", "perfect", "oracle tree"):
        sped = [item for item in requests if item.acceptance().steps < len(item.output)]
        assert any(item.grammar and item.penalties for item in sped)


def test_a_plain_request_is_the_same_beside_extras_and_after_them():
    _, target, expected = reference(CHAIN_DTYPE)
    loop, requests = make_loop(target, overlap=True), workload()
    run(loop, requests)
    for item in (requests := workload()):
        item.penalties = item.grammar = item.logprobs = None
    outputs = run(loop, requests)
    for output, item in zip(outputs, expected, strict=True):
        if item.grammar or not item.penalties:  # a penalty need not change a short text
            assert (output == item.output) == (item.grammar is None)
