"""Qwen3.5's MTP head, made of transformers' own modules, which have no such head."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class ReferenceMtp(nn.Module):
    """Its parameters have a checkpoint's names, less the "mtp." before them."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        inner, hidden = model.model, model.config.hidden_size
        attending = [layer for layer in inner.layers if hasattr(layer, "self_attn")]
        self.layers = nn.ModuleList([copy.deepcopy(attending[-1])])
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(inner.norm))

    def forward(self, model: PreTrainedModel, next_tokens: Tensor, states: Tensor) -> Tensor:
        """`states` [rows, length, hidden] are the model's, each a position before its token."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
        positions = torch.arange(x.shape[1], device=x.device)[None]
        axes = positions.expand(3, 1, -1) if "3_5" in model.config.model_type else positions
        mask = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)[None, None]
        angles = model.model.rotary_emb(x, axes)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))
