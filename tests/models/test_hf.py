"""Models that run on transformers' own modules, against transformers, in fp32."""

import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from batchspec import BatchspecError, Engine, Sampling
from greedy import SMALL, assert_greedy_equals_transformers, edit_config
from tiny_models import VOCAB, make_model, make_tokenizer, reference_greedy, save_model

WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.5] * 4,
    "long_factor": [4.0] * 8,
}
FAMILIES = {
    "gemma3 soft-capped": ("gemma3_text", WINDOWED | {"final_logit_softcapping": 2.0}),
    "gemma2 soft-capped": (
        "gemma2",
        WINDOWED | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    ),
    "olmo2": ("olmo2", {}),
    "phi3 window": ("phi3", {"sliding_window": 20}),
    "phi3 longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128},
    ),
    "llama gelu": ("llama", {"hidden_act": "gelu"}),
    "stablelm": ("stablelm", {}),  # it hands no keyword argument on to its attention
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_output_equals_transformers(tmp_path, name):
    family, settings = FAMILIES[name]
    assert_greedy_equals_transformers(save_model(tmp_path, family, pad_token_id=0, **settings))


@pytest.mark.parametrize("top_k", [1, 3])
def test_it_drafts_for_itself_from_memory_and_logprobs_have_its_cap(tmp_path, top_k):
    family, settings = FAMILIES["gemma2 soft-capped"]
    model = make_model(family, **settings)
    model.set_attn_implementation("eager")
    drafts = {"drafter": "model", "draft_model": model, "draft_tokens": 4, "draft_top_k": top_k}
    engine = Engine(save_model(tmp_path, family, **settings), **drafts, **SMALL)
    prompt, sampling = list(range(3, 40)), Sampling(max_tokens=21, ignore_eos=True)
    (done,) = engine.generate([prompt], sampling, logprobs=True)
    assert done.mean_acceptance_length >= (5 if top_k == 1 else 2)
    with torch.no_grad():  # the caller's model is as it was
        table = model(torch.tensor([prompt + done.token_ids])).logits[0, 36:-1].log_softmax(1)
    assert done.logprobs == pytest.approx(table[range(21), done.token_ids].tolist(), abs=1e-3)


@pytest.mark.hub
def test_gpt2_with_distilgpt2_drafting():
    name, drafts = "openai-community/gpt2", {"draft_model": "distilbert/distilgpt2"}
    engine = Engine(name, drafter="model", draft_tokens=3, **drafts, **SMALL)
    prompts = ["The capital of France is", "One, two, three, four,"]
    sampling = Sampling(temperature=0, max_tokens=16)
    drafted = engine.generate(prompts, sampling)
    engine.disable_speculation()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    expected = [reference_greedy(model, tokenizer.encode(prompt), 16) for prompt in prompts]
    assert [c.token_ids for c in drafted] == expected
    assert [c.token_ids for c in engine.generate(prompts, sampling)] == expected
    assert sum(c.num_accepted_draft_tokens for c in drafted) > 5


def test_the_log_names_the_path_and_its_limits(tmp_path, tiny, caplog):
    family, settings = FAMILIES["phi3 longrope"]
    with caplog.at_level(logging.INFO, "batchspec"):
        Engine(tiny, **SMALL)
        Engine(save_model(tmp_path, family, pad_token_id=0, **settings), **SMALL)
    fused, wrapped = (m for m in caplog.messages if "KV cache of" in m)
    assert "fused path" in fused
    assert "transformers' own modules (for its model_type='phi3'), context of 128" in wrapped
    assert "not batch-invariant" in wrapped


@pytest.mark.parametrize(
    ("family", "architecture", "cause"),
    [
        ("mamba", "MambaForCausalLM", "state-space"),
        ("jamba", "JambaForCausalLM", "hybrid"),
        ("nemotron_h", "NemotronHForCausalLM", "hybrid"),
        ("t5", "T5ForConditionalGeneration", "encoder-decoder"),
        ("bert", "BertForMaskedLM", "not a causal language model"),
        ("glm4v", "Glm4vForConditionalGeneration", "text half"),
        ("bloom", "BloomForCausalLM", "attention interface"),
    ],
)
def test_other_kinds_are_refused_by_name_without_their_weights(
    tmp_path, family, architecture, cause
):
    AutoConfig.for_model(family, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(BatchspecError, match=rf"\({architecture}\) is not supported: .*{cause}"):
        Engine(tmp_path, **SMALL)


def test_attention_that_ours_would_get_wrong_is_refused(tmp_path):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "max_position_embeddings": 131072}
    with pytest.raises(BatchspecError, match="attention has sinks"):
        Engine(save_model(tmp_path / "a", "gpt_oss", swiglu_limit=5.0, **experts), **SMALL)
    # Its positions come from the length of its input, not from the ids that it is given.
    sizes = {"d_model": 32, "decoder_layers": 1, "encoder_layers": 1, "decoder_attention_heads": 2}
    config = AutoConfig.for_model("bart", vocab_size=VOCAB, init_std=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(BatchspecError, match="is not supported"):
        Engine(tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "lacks 11 tensors"),
        ({"num_hidden_layers": 1}, {}, "does not explain: model.layers.1"),
        ({"intermediate_size": 80}, {}, "has shape"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "only the fused path"),
        ({}, {"quantization": "fp8"}, "model.quantization=fp8 needs the fused path"),
        ({}, {"drafter": "eagle", "draft_model": "head"}, "drafter=eagle needs the fused path"),
    ],
)
def test_what_this_path_cannot_do_is_refused(tmp_path, changes, arguments, message):
    edit_config(save_model(tmp_path, "olmo2"), **changes)
    with pytest.raises(BatchspecError, match=message):
        Engine(tmp_path, **arguments, **SMALL)
