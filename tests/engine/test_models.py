"""The forward pass against transformers, in fp32, and what is refused."""

import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchspec import BatchspecError, Engine, Sampling
from tiny_models import SMOLLM, VOCAB, make_model, make_tokenizer, reference_greedy, save_model

SMALL = {"dtype": "float32", "max_requests": 4, "kv_cache_tokens": 2048}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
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
}


def assert_greedy_equals_transformers(folder):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 17, 90)]
    engine = Engine(folder, draft_tokens=3, **SMALL)
    ours = engine.generate(prompts, Sampling(temperature=0, max_tokens=30, ignore_eos=True))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert [c.token_ids for c in ours] == [reference_greedy(theirs, p, 30) for p in prompts]


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: config[k] for k in config if k not in remove})
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_output_equals_transformers(tmp_path, name):
    family, settings = FAMILIES[name]
    assert_greedy_equals_transformers(save_model(tmp_path, family, **settings))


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
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "evil.Config"}}, "homemade"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}, "yarn"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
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
