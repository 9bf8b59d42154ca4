"""Models with Gated DeltaNet layers against transformers, in fp32, and what they refuse."""

import logging
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from batchspec import BatchspecError, Engine, Sampling
from greedy import SMALL, edit_config
from hybrids import HYBRIDS, make_hybrid, make_mtp, save_hybrid
from tiny_models import VOCAB, reference_greedy, save_model

GREEDY = Sampling(temperature=0, max_tokens=20, ignore_eos=True)
PROMPTS = [random.Random(length).choices(range(VOCAB), k=length) for length in (1, 17, 90)]


def assert_equals_transformers(folder, model, **options):
    done = Engine(folder, **SMALL | options).generate(PROMPTS, GREEDY)
    assert [c.token_ids for c in done] == [reference_greedy(model, p, 20) for p in PROMPTS]


@pytest.mark.parametrize("family", HYBRIDS)
def test_greedy_output_equals_transformers(tmp_path, caplog, family):
    model = make_hybrid(family)
    save_hybrid(tmp_path, model, make_mtp(model))
    with caplog.at_level(logging.INFO, "batchspec"):
        assert_equals_transformers(tmp_path, model, drafter="mtp", draft_tokens=3)
    assert "fused path" in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_half_of_a_model_with_images(tmp_path, family):
    text = make_hybrid(f"{family}_text", linear_conv_kernel_dim=3, attention_bias=True)
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    published = load_file(save_hybrid(tmp_path, model) / "model.safetensors")
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in published
    assert_equals_transformers(tmp_path, text, drafter="none")


def test_tied_embeddings_and_the_end_token_may_be_declared_for_the_text_half_alone(tmp_path):
    model = make_hybrid(tie_word_embeddings=True)
    (first,) = reference_greedy(model, PROMPTS[1], 1)
    text = model.config.to_dict() | {"eos_token_id": first}
    (save_hybrid(tmp_path, model) / "generation_config.json").unlink()
    AutoConfig.for_model("qwen3_5", text_config=text).save_pretrained(tmp_path)
    (done,) = Engine(tmp_path, **SMALL).generate(PROMPTS[1:2], Sampling(temperature=0))
    assert (done.token_ids, done.finish_reason) == ([first], "stop")


def test_prompt_logprobs_equal_transformers_after_a_cached_prefix(tmp_path):
    model, prompt = make_hybrid(), PROMPTS[-1]
    engine = Engine(save_hybrid(tmp_path, model), **SMALL)
    engine.generate([prompt], GREEDY)
    (done,) = engine.generate([prompt], GREEDY, prompt_logprobs=True)
    with torch.no_grad():
        theirs = model(torch.tensor([prompt])).logits[0].log_softmax(1)
    expected = theirs[range(len(prompt) - 1), prompt[1:]].tolist()
    assert done.prompt_logprobs[1:] == pytest.approx(expected, abs=2e-3)


def test_the_default_drafter_is_the_checkpoints_head_if_it_has_one(tmp_path):
    model = make_hybrid(mtp_num_hidden_layers=1)
    assert Engine(save_hybrid(tmp_path, model), **SMALL).speculation == "suffix"
    assert Engine(save_hybrid(tmp_path, model, make_mtp(model)), **SMALL).speculation == "mtp"


def test_drafters_that_cannot_work_are_refused_by_name(tmp_path):
    hybrid, plain = save_hybrid(tmp_path / "hybrid", make_hybrid()), save_model(tmp_path / "plain")
    with pytest.raises(BatchspecError, match="MTP head"):
        Engine(hybrid, drafter="mtp", **SMALL)
    with pytest.raises(BatchspecError, match="recurrent"):
        Engine(plain, drafter="model", draft_model=hybrid, **SMALL)
    with pytest.raises(BatchspecError, match="top_k"):
        Engine(hybrid, drafter="model", draft_model=plain, draft_top_k=2, **SMALL)


def test_a_head_size_without_a_kernel_is_refused_by_name(tmp_path):
    edit_config(save_hybrid(tmp_path, make_hybrid()), linear_value_head_dim=32)
    with pytest.raises(BatchspecError, match="linear_value_head_dim=32"):
        Engine(tmp_path, **SMALL)
