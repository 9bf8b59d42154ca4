"""A transformers model as a decoder over a flat batch and a paged cache."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.cache.spec import StateSpec, StateView
from batchspec.layers.attention import AttentionSpec
from batchspec.layers.batch import Batch
from batchspec.models.hf.attention import PAGED, SURVEY, AttentionHook, Paged, Survey, Unsupported
from batchspec.models.protocol import AuxHiddenStates
from batchspec.models.spec import ModelSpec
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.fp8 import FP8


class HFDecoder:
    """It takes over `model`, and learns the sizes of its layers from a trial pass."""

    syncs = False

    def __init__(self, spec: ModelSpec, model: Any, kernels: Kernels) -> None:
        self.kernels = kernels
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        self._body = model.get_decoder()
        # Some models call their LM head `decoder`.
        if self._body is model or isinstance(self._body, nn.Linear):
            self._body = model.base_model
        self._hook = AttentionHook(self._body)
        self._head = copy.copy(model)  # The copy shares the weights.
        self._head._modules = {
            name: _Given() if self._body in child.modules() else child
            for name, child in model.named_children()
        }
        model.set_attn_implementation(SURVEY)
        tokens, survey = torch.arange(4, device=self.device), Survey()
        states = self._run(tokens, tokens, survey)
        _check_layers(spec, survey.calls)
        model.set_attn_implementation(PAGED)
        self.spec = replace(spec, vocab=self.logits(states).shape[1], hidden=states.shape[1])
        kv_dtype = FP8 if spec.fp8_cache else self.dtype
        self.states: Sequence[StateSpec] = [c.state(kv_dtype, spec.context) for c in survey.calls]
        self.carried_widths: tuple[int, ...] = (self.spec.hidden,)
        self.activation_width = _activation_width(self.spec, survey.calls)

    def begin(
        self, batch: Batch, cache: Sequence[StateView], aux: AuxHiddenStates | None = None
    ) -> tuple[Tensor, ...]:
        """It runs the whole model, which gives no way to stop early or to read its layers."""
        assert not (aux and aux.layers)
        paged = Paged(self.states, self.kernels, batch, cache)
        return (self._run(batch.tokens, batch.positions, paged),)

    def finish(self, *carried: Tensor) -> Tensor:
        return carried[0]

    def logits(self, states: Tensor) -> Tensor:
        """The model's own code runs, since some models scale or cap what their head gives."""
        logits: Tensor = self._head(inputs_embeds=states[None], use_cache=False).logits[0]
        return logits.contiguous()

    def _run(self, tokens: Tensor, positions: Tensor, attention: Paged | Survey) -> Tensor:
        with self._hook.holding(attention):
            output = self._body(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False
            )
        states: Tensor = output[0][0]
        return states


def _check_layers(spec: ModelSpec, layers: Sequence[AttentionSpec]) -> None:
    if not layers:
        raise Unsupported("its code does not use transformers' attention interface")
    if len(layers) < spec.layers:
        raise Unsupported("it is a hybrid model, with layers that have no attention")
    for layer in layers:
        layer.check(spec.name)


def _activation_width(spec: ModelSpec, layers: Sequence[AttentionSpec]) -> int:
    """Nothing is fused here, so an MLP holds about six of its inner tensors at once."""
    inner = getattr(spec.config.get_text_config(), "intermediate_size", None) or 4 * spec.hidden
    attention = max(2 * (layer.heads + layer.kv_heads) * layer.head_dim for layer in layers)
    return 6 * int(max(inner) if isinstance(inner, list) else inner) + 5 * spec.hidden + attention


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
