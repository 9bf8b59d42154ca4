"""Compares a checkpoint's greedy output with transformers', in fp32."""

import json
import random

import torch
from transformers import AutoModelForCausalLM

from batchspec import Engine, Sampling
from tiny_models import VOCAB, reference_greedy

SMALL = {"dtype": "float32", "max_requests": 4, "kv_cache_tokens": 2048}


def assert_greedy_equals_transformers(folder, quantized=None):
    """With drafts and without, on prompts shorter and longer than any window.

    With `quantized`, the engine runs that folder, which holds the same values.
    """
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 17, 90)]
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    expected = [reference_greedy(theirs, prompt, 30) for prompt in prompts]
    folder = quantized or folder
    engine = Engine(folder, drafter="model", draft_model=folder, draft_tokens=3, **SMALL)
    sampling = Sampling(temperature=0, max_tokens=30, ignore_eos=True)
    drafted = engine.generate(prompts, sampling)
    assert [c.token_ids for c in drafted] == expected
    assert all(c.mean_acceptance_length > 3 for c in drafted)
    engine.disable_speculation()
    assert [c.token_ids for c in engine.generate(prompts, sampling)] == expected


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: config[k] for k in config if k not in remove})
    )
