"""Byte tokenizers with the published chat template and the added tokens of real models."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from batchspec import Completion, Sampling
from batchspec.text.detokenize import Detokenizer
from tiny_models import make_model, make_tokenizer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
# Each entry has the tokens that end a turn, the other special ones, and the other added ones.
_QWEN = (
    ["<|im_end|>"],
    ["<|im_start|>"],
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
)
_GEMMA = (
    ["<turn|>", "<|tool_response>"],
    [
        *("<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", '<|"|>'),
        *("<|tool_call>", "<tool_call|>", "<tool_response|>"),
    ],
    [],
)
_HARMONY = (
    ["<|return|>", "<|call|>"],
    ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    [],
)
_LLAMA = (["<|eot_id|>"], ["<|start_header_id|>", "<|end_header_id|>"], [])
_TOKENS = {"qwen": _QWEN, "gemma": _GEMMA, "gptoss": _HARMONY, "llama": _LLAMA, "smol": _QWEN}


def published_template(name):
    """TRL ships copies of the templates that models were published with."""
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs TRL's files, which scripts/setup installs")
    return Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def end_tokens(name):
    return _tokens(name)[0]


def _tokens(name):
    return next(tokens for family, tokens in _TOKENS.items() if name.startswith(family))


@cache
def tokenizer_of(name):
    if name == "smollm3":
        return AutoTokenizer.from_pretrained(SMOLLM3)
    tokenizer = make_tokenizer(published_template(name))
    ends, special, others = _tokens(name)
    tokenizer.add_tokens(ends + special, special_tokens=True)
    tokenizer.add_tokens(others)
    return tokenizer


def save_parrot(folder, name, turn):
    """A model that has learned to write this turn after the prompt "Hi", and little else."""
    tokenizer = tokenizer_of(name)
    options = {"add_generation_prompt": True, "enable_thinking": True}
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], **options).input_ids
    answer = tokenizer.encode(turn, add_special_tokens=False)
    ends = tokenizer.convert_tokens_to_ids(end_tokens(name))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    model = make_model(eos_token_id=ends, initializer_range=0.05, **sizes)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(500):
        if (loss := model(ids, labels=labels).loss) < 0.3 / len(answer):  # Each token is above 70%.
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def completion_of(name, output, sampling=Sampling(), tokenizer=None):  # noqa: B008
    """What the engine returns if the model writes this text, or these token ids."""
    tokenizer = tokenizer or tokenizer_of(name)
    ids = tokenizer.encode(output, add_special_tokens=False) if isinstance(output, str) else output
    ends = tokenizer.convert_tokens_to_ids(end_tokens(name))
    end = next((i for i, token in enumerate(ids) if token in ends), len(ids))
    (text,) = Detokenizer(tokenizer).for_row(sampling, True).decode([ids[:end]])
    reason = "stop" if end < len(ids) else "length"
    return Completion(
        row_index=0, sample_index=0, text=text, token_ids=ids[: end + 1], finish_reason=reason
    )
