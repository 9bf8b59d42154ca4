"""A transformers model as a decoder over a flat batch and a paged cache."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.layers.batch import Batch
from batchspec.models.hf.attention import PAGED, SURVEY, AttentionHook, Paged, Survey, Unsupported
from batchspec.models.spec import ModelSpec, check_attention
from batchspec_kernels import Kernels


class HFDecoder:
    """It takes over `model`. `spec` gets the attention's true sizes."""

    def __init__(self, spec: ModelSpec, model: Any, kernels: Kernels) -> None:
        self.kernels = kernels
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        self._body = model.get_decoder()
        if self._body is model or isinstance(self._body, nn.Linear):  # a head of that name
            self._body = model.base_model
        self._hook = AttentionHook(self._body)
        self._head = copy.copy(model)  # it shares the weights
        self._head._modules = {
            name: _Given() if self._body in child.modules() else child
            for name, child in model.named_children()
        }
        model.set_attn_implementation(SURVEY)
        self.spec = check_attention(self._surveyed(spec))
        model.set_attn_implementation(PAGED)
        self._no_turn = torch.zeros(1, self.spec.head_dim, device=self.device)
        self._no_turn[:, : self.spec.head_dim // 2] = 1

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        paged = Paged(self.spec, self.kernels, batch, cache, self._no_turn)
        return self._run(batch.tokens, batch.positions, paged)

    def logits(self, states: Tensor) -> Tensor:
        """Through the model's own code, since some scale or cap what their head gives."""
        logits: Tensor = self._head(inputs_embeds=states[None], use_cache=False).logits[0]
        return logits.contiguous()

    def _run(self, tokens: Tensor, positions: Tensor, attention: Paged | Survey) -> Tensor:
        with self._hook.holding(attention):
            output = self._body(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False
            )
        states: Tensor = output[0][0]
        return states

    def _surveyed(self, spec: ModelSpec) -> ModelSpec:
        tokens, survey = torch.arange(4, device=self.device), Survey()
        states = self._run(tokens, tokens, survey)
        if not survey.calls:
            raise Unsupported("its code does not use transformers' attention interface")
        if len(survey.calls) < spec.layers:
            raise Unsupported("it is a hybrid model, with layers that have no attention")
        if len({(call.heads, call.kv_heads) for call in survey.calls}) > 1:
            raise Unsupported("its layers have different numbers of heads")
        return replace(
            spec,
            vocab=self.logits(states).shape[1],
            hidden=states.shape[1],
            heads=survey.calls[0].heads,
            kv_heads=survey.calls[0].kv_heads,
            head_dim=max(call.head_dim for call in survey.calls),
            windows=tuple(call.window * (call.window < spec.context) for call in survey.calls),
        )


class _Given(nn.Module):
    """Stands in for the layers: the embeddings that it is given are the final states."""

    @property
    def decoder(self) -> "_Given":
        """Some models call their layers by this longer path."""
        return self

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> "_Output":
        return _Output(inputs_embeds)


class _Output:
    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        """A model passes on its layers' other outputs, under names of its own."""
        if name.startswith("_"):
            raise AttributeError(name)
