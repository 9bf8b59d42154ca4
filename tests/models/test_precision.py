"""FP8 weights and caches. A CPU refuses them, so there these tests lift the refusal."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchspec import BatchspecError, Engine, Sampling
from batchspec.models import quantization
from fp8_checkpoints import FORMATS, compressed, publish
from greedy import edit_config
from hybrids import make_hybrid, save_hybrid
from tiny_models import DEVICE, save_model

SMALL = {
    "dtype": "bfloat16" if DEVICE == "cuda" else "float32",
    "max_requests": 4,
    "kv_cache_tokens": 1024,
}
WIDE = {"hidden_size": 144, "intermediate_size": 272, "initializer_range": 0.03}
FAMILIES = {
    "qwen2": WIDE,
    "gemma3_text": WIDE | {"sliding_window": 20, "sliding_window_pattern": 2},
    "smollm3": WIDE | {"no_rope_layers": [1, 0], "pad_token_id": 0},
    "qwen3_moe": WIDE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 144},
}
HYBRID = WIDE | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
PROMPTS = [list(range(5, 60)), [7, 8, 9] * 9]


@pytest.fixture
def any_card(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(quantization, "is_hopper", lambda device: True)


def scores(folder, **options):
    engine = Engine(folder, drafter="none", **SMALL | options)
    done = engine.generate(PROMPTS, Sampling(max_tokens=1), prompt_logprobs=True)
    return torch.tensor([x for completion in done for x in completion.prompt_logprobs[1:]])


def assert_near_but_not_equal(ours, exact):
    assert 1e-4 < (ours - exact).std() / exact.std() < 0.2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_fp8_stays_near_the_model(any_card, tmp_path, caplog, family, option):
    save_model(tmp_path, family, **FAMILIES[family])
    assert_near_but_not_equal(scores(tmp_path, **{option: "fp8"}), scores(tmp_path))
    assert ("ruins the text" in caplog.text) == ((family, option) == ("qwen2", "kv_cache_dtype"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", FORMATS)
def test_a_published_checkpoint_stays_near_its_source(any_card, tmp_path, family, form):
    exact = scores(save_model(tmp_path, family, **FAMILIES[family]))
    assert_near_but_not_equal(scores(publish(tmp_path, form)), exact)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_a_hybrid_in_its_published_block_layout_stays_near_its_source(any_card, tmp_path, family):
    exact = scores(save_hybrid(tmp_path, make_hybrid(family, **HYBRID)))
    assert_near_but_not_equal(scores(publish(tmp_path, "block"), kv_cache_dtype="fp8"), exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_and_the_batch_change_no_token(any_card, tmp_path, family):
    save_model(tmp_path, family, **FAMILIES[family])
    fp8 = SMALL | {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    drafts = {"drafter": "model", "draft_model": tmp_path, "draft_tokens": 3}
    sampling = Sampling(max_tokens=30, n=2, ignore_eos=True)
    alone = Engine(tmp_path, drafter="none", **fp8 | {"max_requests": 1}).generate(
        PROMPTS, sampling
    )
    drafted = Engine(tmp_path, **drafts, **fp8).generate(PROMPTS, sampling)
    assert [c.token_ids for c in drafted] == [c.token_ids for c in alone]
    assert all(c.num_accepted_draft_tokens for c in drafted)


def test_a_missing_or_misshapen_scale_is_refused(any_card, tmp_path):
    path = publish(save_model(tmp_path, "qwen2", **WIDE), "block") / "model.safetensors"
    tensors, name = load_file(path), "model.layers.1.mlp.up_proj.weight_scale_inv"
    for scales, message in [({}, "lacks the scales of"), ({name: torch.ones(5, 2)}, "shape")]:
        save_file({k: v for k, v in tensors.items() if k != name} | scales, path)
        with pytest.raises(BatchspecError, match=message):
            Engine(tmp_path, **SMALL)


@pytest.mark.parametrize(
    "config",
    [
        compressed(type="int"),
        compressed(num_bits=4),
        compressed(strategy="group", group_size=32),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        {"quant_method": "fp8", "fmt": "e5m2"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ],
    ids=json.dumps,
)
def test_other_quantization_is_refused(tmp_path, config):
    edit_config(save_model(tmp_path), quantization_config=config)
    with pytest.raises(BatchspecError, match="quantization is not supported"):
        Engine(tmp_path, **SMALL)


@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_a_device_without_fp8_is_refused(tiny, option):
    with pytest.raises(
        BatchspecError, match=f"model.{option}=fp8 needs a Hopper GPU.* not the CPU"
    ):
        Engine(tiny, device="cpu", **{option: "fp8"})
