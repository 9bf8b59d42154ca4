"""The forward pass against transformers, in fp32, and what is refused."""

import logging
import math
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from batchspec import BatchspecError, Engine, Sampling
from batchspec.models import load
from batchspec.models.config import spec_of
from greedy import SMALL, assert_greedy_equals_transformers, edit_config
from tiny_models import SMOLLM, make_model, make_tokenizer, save_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = SLIDING | {
    "query_pre_attn_scalar": 40,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
SMOLLM3 = {"no_rope_layers": [1, 0], "pad_token_id": 0}
FAMILIES = {
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3 wide heads": ("gemma3_text", GEMMA3 | {"head_dim": 256, "attention_bias": True}),
    "smollm3": ("smollm3", SMOLLM3),
    "smollm3 window": ("smollm3", SMOLLM3 | {"use_sliding_window": True, "sliding_window": 20}),
    "ministral": ("ministral", SLIDING),
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112}),
    "qwen2 window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
    ),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn tuned": (
        "qwen2",
        {
            "rope_parameters": YARN
            | {"beta_fast": 4, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
        },
    ),
    "mixtral window": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe, partly dense": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_output_equals_transformers(tmp_path, caplog, name):
    family, settings = FAMILIES[name]
    with caplog.at_level(logging.INFO, "batchspec"):
        assert_greedy_equals_transformers(save_model(tmp_path, family, **settings))
    assert "fused path" in caplog.text


def test_the_text_half_of_gemma_3_with_images(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = make_model("gemma3_text", **GEMMA3)
    config = AutoConfig.for_model(
        "gemma3", text_config=text.config.to_dict(), vision_config=sizes | {"num_hidden_layers": 1}
    )
    model = AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    published = load_file(tmp_path / "model.safetensors")
    assert "language_model.model.layers.0.self_attn.q_norm.weight" in published
    assert spec_of(config, "gemma").hf_reason is None
    assert_greedy_equals_transformers(tmp_path)
    drafts = {"drafter": "model", "draft_model": model, "draft_tokens": 3}  # Its names differ.
    (done,) = Engine(tmp_path, **drafts, **SMALL).generate([[5]], Sampling(max_tokens=13))
    assert done.draft_acceptance_rate == 1


def test_ministral_under_mistrals_name(tmp_path):
    save_model(tmp_path, "ministral", **SLIDING)
    edit_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    assert_greedy_equals_transformers(tmp_path)


def test_dual_chunk_attention_limits_the_context_to_its_first_chunk():
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    config = AutoConfig.for_model(
        "qwen2", max_position_embeddings=1010000, dual_chunk_attention_config=chunks
    )
    assert spec_of(config, "qwen").context == 253952


def test_a_checkpoint_in_several_files(tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="100KB")
    make_tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_greedy_equals_transformers(tmp_path)


def test_the_rope_base_survives_the_transformers_4_layout(tmp_path):
    def generate():
        sampling = Sampling(temperature=0, max_tokens=30, ignore_eos=True)
        return Engine(tmp_path, drafter="none", **SMALL).generate([list(range(80))], sampling)

    save_model(tmp_path, rope_parameters=LLAMA3 | {"rope_theta": 500000.0})
    new_layout = generate()
    edit_config(tmp_path, remove=["rope_parameters"], rope_theta=500000.0, rope_scaling=LLAMA3)
    assert generate() == new_layout
    assert_greedy_equals_transformers(tmp_path)
    edit_config(tmp_path, rope_theta=10000.0)
    assert generate() != new_layout


@pytest.mark.hub
def test_smollm_greedy_output_equals_transformers():
    name = os.environ.get("BATCHSPEC_TEST_MODEL", SMOLLM)
    prompts = ["Name three rivers.", "Repeat twice: the cat sat on the mat, and the dog slept."]
    ours = Engine(name, draft_tokens=3, **SMALL).generate(
        prompts, Sampling(temperature=0, max_tokens=32)
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, completion in zip(prompts, ours, strict=True):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**inputs, do_sample=False, max_new_tokens=32)
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        assert completion.token_ids == new
        assert completion.text == tokenizer.decode(new, skip_special_tokens=True)
    assert sum(completion.num_accepted_draft_tokens for completion in ours) > 0


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "evil.Config"}}, "homemade"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"intermediate_size": 80}, r"mlp\.\w+_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "lacks 9 tensors, such as model.layers.2"),
        ({"num_hidden_layers": 1}, "does not explain: model.layers.1"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, named):
    edit_config(save_model(tmp_path), **changes)
    with pytest.raises(BatchspecError, match=named):
        Engine(tmp_path, **SMALL)


def test_yarn_extends_a_context_that_the_config_leaves_short(tmp_path):
    save_model(tmp_path, "qwen3", rope_parameters=YARN, max_position_embeddings=80)
    (done,) = Engine(tmp_path, **SMALL).generate([[5] * 250], Sampling(ignore_eos=True))
    assert (done.completion_tokens, done.finish_reason) == (6, "length")


def test_yarn_takes_vllms_factor_for_attention(tmp_path):
    def logprobs(**rope):
        engine = Engine(save_model(tmp_path, rope_parameters=YARN | rope), **SMALL)
        return engine.generate([[5, 6, 7]], Sampling(max_tokens=4), logprobs=True)[0].logprobs

    cancelled = logprobs(attn_factor=1 / (1 + 0.1 * math.log(4)))
    assert cancelled == pytest.approx(logprobs(attention_factor=1.0), abs=1e-4)


def test_a_mixture_in_memory_drafts_for_itself(tmp_path):
    save_model(tmp_path, "mixtral")
    drafts = {"drafter": "model", "draft_model": make_model("mixtral"), "draft_tokens": 3}
    sampling = Sampling(max_tokens=13, ignore_eos=True)
    (done,) = Engine(tmp_path, **drafts, **SMALL).generate([[5]], sampling)
    assert done.draft_acceptance_rate == 1


@pytest.mark.parametrize("family", ["llama", "mixtral", "olmo2"])
def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(
    tmp_path, monkeypatch, family
):
    model = make_model(family, tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(load, "free_bytes", lambda device: 1000)
    needed = 4 * model.num_parameters()
    message = f"need {needed:,} bytes .* 1,000 bytes .* Try model.dtype=bfloat16"
    with pytest.raises(BatchspecError, match=message):
        Engine(tmp_path, **SMALL)


def test_damaged_or_pickled_weights_are_refused(tmp_path):
    weights = save_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(BatchspecError, match="cannot read the weights"):
        Engine(tmp_path, **SMALL)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(BatchspecError, match="only safetensors"):
        Engine(tmp_path, **SMALL)


def test_an_overflow_fails_its_own_row_alone(tmp_path):
    weights = load_file(save_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = torch.nan
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    prompts = [[*range(10, 30), 200, 7], list(range(10, 50))]  # they share their first page
    bad, good = Engine(tmp_path, **SMALL).generate(prompts, Sampling(temperature=0, max_tokens=3))
    assert bad.error.startswith("non_finite_logits")
    assert good.completion_tokens == 3
