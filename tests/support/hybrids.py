"""Tiny Qwen3.5 models, and their MTP head made of transformers' own modules."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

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


class ReferenceMtp(nn.Module):
    def __init__(self, model):
        super().__init__()
        inner, hidden = model.model, model.config.hidden_size
        self.layers = nn.ModuleList(
            [copy.deepcopy(x) for x in inner.layers if hasattr(x, "self_attn")][-1:]
        )
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(inner.norm))
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.2)

    def forward(self, model, next_tokens, states):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
        length = x.shape[1]
        positions = torch.arange(length)[None]
        axes = positions.expand(3, 1, -1) if "3_5" in model.config.model_type else positions
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        angles = model.model.rotary_emb(x, axes)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def save_hybrid(folder, model, head=None):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if head:
        tensors = load_file(folder / "model.safetensors") | head.state_dict(prefix="mtp.")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
