"""Whole jobs on the other kinds of model."""

import re
from pathlib import Path

import pytest

from batchspec.models import quantization
from hybrids import make_hybrid, make_mtp, save_hybrid
from running import texts, write_prompts
from tiny_models import DEVICE, save_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "beta_fast": 8}
HALF = "model.dtype=bfloat16"


@pytest.fixture(autouse=True)
def any_card(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(quantization, "is_hopper", lambda device: True)


def train(jobs, *overrides, status=0):
    given = [
        "input.path=out",
        "output.dir=head",
        "train.minutes=0.01",
        "engine.kv_cache_tokens=512",
    ]
    return jobs.main("job=train_drafter", *given, *overrides, status=status)


@pytest.mark.parametrize("key", ["model.quantization", "model.kv_cache_dtype"])
def test_fp8_is_pinned(jobs, key):
    write_prompts(count=2)
    assert "FP8" in jobs.run(HALF, f"{key}=fp8")
    assert f"{key} was 'fp8'" in jobs.run(HALF, status=2)
    jobs.run(HALF, f"{key}=fp8")


@pytest.mark.parametrize("kind", ["eagle", "glide"])
def test_a_head_trains_for_and_drafts_for_a_mixture_with_yarn_in_fp8(jobs, kind):
    rope = YARN | {"original_max_position_embeddings": 128}
    settings = {"num_hidden_layers": 6, "num_local_experts": 3, "rope_parameters": rope}
    jobs.model = save_model("model", "mixtral", **settings)
    write_prompts()
    fp8 = ["model.quantization=fp8", "model.kv_cache_dtype=fp8"] + [HALF] * (DEVICE == "cuda")
    jobs.run(*fp8, "drafter=none")
    train(jobs, f"drafter={kind}", *fp8)
    jobs.run(*fp8, f"drafter={kind}", "drafter.name=head", "drafter.tokens=2", "output.dir=again")
    assert texts("again") == texts("out")


def test_a_hybrid_runs_a_job_with_a_structure_and_trains_a_head(jobs):
    model = make_hybrid("qwen3_5_moe_text", num_hidden_layers=8, layer_types=None)
    jobs.model = save_hybrid(Path("model"), model, make_mtp(model))
    write_prompts()
    features = ["sampling.regex='[a-f]{9}'", "sampling.max_tokens=12", "output.logprobs=true"]
    assert "drafter=mtp" in jobs.run(*features, "drafter.tokens=2")
    assert all(re.fullmatch("[a-f]{9}", text) for *_, text in texts())
    train(jobs, "drafter=eagle")
    jobs.run(*features, "drafter=eagle", "drafter.name=head", "output.dir=again")
    assert texts("again") == texts("out")


def test_a_job_runs_on_transformers_modules_but_trains_no_head(jobs):
    jobs.model = save_model("model", "olmo2")
    write_prompts()
    printed = jobs.run()
    assert "transformers' own modules" in printed
    assert "%|" not in printed
    assert len(texts()) == 12
    assert "job=train_drafter needs the fused path" in train(jobs, "drafter=eagle", status=2)
