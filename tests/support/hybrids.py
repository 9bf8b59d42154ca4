"""Tiny Qwen3.5 models, and random MTP heads for them."""

import torch
from mtp_wiring import ReferenceMtp
from safetensors.torch import load_file, save_file

from tiny_models import make_model, make_tokenizer

DENSE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
SPARSE = DENSE | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
NEXT = SPARSE | {
    "mlp_only_layers": [1],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
HYBRIDS = {"qwen3_5_text": DENSE, "qwen3_5_moe_text": SPARSE, "qwen3_next": NEXT}


def make_hybrid(family="qwen3_5_text", **settings):
    model = make_model(family, **HYBRIDS[family] | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # The states must last for many pages.
            parameter.data.uniform_(-5, 0)
        elif "norm" in name and "linear_attn" not in name:
            parameter.data -= 1
    return model


def make_mtp(model):
    torch.manual_seed(0)
    head = ReferenceMtp(model)
    for parameter in head.parameters():
        parameter.data.normal_(0, 0.2)
    return head


def save_hybrid(folder, model, head=None):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if head:
        tensors = load_file(folder / "model.safetensors") | head.state_dict(prefix="mtp.")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
