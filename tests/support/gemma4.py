"""Tiny Gemma 4 models, and random assistants for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiny_models import make_model

WINDOW = 20
DENSE = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "initializer_range": 0.1,
}
SPARSE = DENSE | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def with_scalars(model):
    """transformers starts them at 1, which would hide a fault."""
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 1.2)
    return model


def make_gemma4(family="gemma4_text", **settings):
    return with_scalars(make_model(family, **DENSE | settings))


def make_assistant(target, text=(), **settings):
    text = make_gemma4(hidden_size=48, **dict(text)).config.to_dict()
    settings = {"backbone_hidden_size": target.config.hidden_size} | settings
    text["num_kv_shared_layers"] = text["num_hidden_layers"]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma4_assistant", text_config=text, **settings)
    )
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data.normal_(*(1.0, 0.2) if parameter.ndim == 1 else (0.0, 0.1))
    return with_scalars(model).eval()
