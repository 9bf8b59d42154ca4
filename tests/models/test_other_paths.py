"""Experts, FP8 and transformers' modules in the engine's loop, on the Triton kernels."""

import pytest
import torch
import triton

from batchspec.drafters.suffix import SuffixDrafter
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.models.config import spec_of
from batchspec.models.hf.load import load_hf
from batchspec_kernels import REFERENCE, TRITON
from gemma4 import SPARSE
from harness import GREEDY, decoder_of, make_loop, request, run
from tiny_models import DEVICE, make_model

VOCAB = 24
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
CAPPED = {"attn_logit_softcapping": 1.0, "sliding_window": 6}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "qwen3_moe": EXPERTS,
    "gemma3_text": SLIDING | {"head_dim": 256},
    "gemma4_text": SPARSE | {"head_dim": 256, "global_head_dim": 512},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": 0},
}


def target(family, dtype, kernels, fp8=False, **settings):
    model, device = make_model(family, vocab_size=VOCAB, **settings), torch.device(DEVICE)
    spec = spec_of(model.config, family)
    if spec.hf_reason:
        return load_hf(spec, model, dtype, device, kernels)
    return decoder_of(model, dtype, kernels, fp8=Fp8Format() if fp8 else None, fp8_cache=fp8)


def suffix(model):
    return SuffixDrafter(3, model.kernels, model.device)


@pytest.mark.skipif(DEVICE == "cuda", reason="there, the tests against transformers do this")
@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_moe", EXPERTS), ("gemma2", CAPPED), ("gemma3_text", SLIDING)]
)
def test_the_triton_kernels_give_the_references_tokens(family, settings):
    def tokens(kernels):
        model = target(family, torch.float32, kernels, **settings)
        requests = [request([3, 4, 5] * (1 + row), 4, row=row) for row in range(2)]
        return run(make_loop(model, suffix(model), max_requests=2), requests)

    assert tokens(TRITON) == tokens(REFERENCE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "fp8"),
    [
        ("qwen3_moe", False),
        ("qwen3_moe", True),
        ("qwen3", True),
        ("gemma3_text", False),
        ("gemma3_text", True),
        ("gemma4_text", False),
        ("gemma4_text", True),
        ("smollm3", True),
    ],
)
def test_no_batch_or_draft_changes_a_token_and_no_step_compiles(monkeypatch, family, fp8):
    def workload():
        sampled = (0.8, 0, 0.9, 0)
        return [
            request([row % VOCAB] * 30, 40, sampled if row % 2 else GREEDY, row)
            for row in range(40)
        ]

    model = target(family, torch.bfloat16, TRITON, fp8, **SETTINGS.get(family, {}))
    expected = run(make_loop(model, max_requests=1), workload())
    loop = make_loop(model, suffix(model), max_requests=64, step_tokens=512, kv_cache_tokens=1600)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda repr, **_: compiled.append(repr)
    )
    assert run(loop, workload()) == expected
    assert (loop.graphs, compiled) == (True, [])
