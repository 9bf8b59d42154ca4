"""The target's pass over a step, and the KV cache and buffers that it writes."""

import torch
from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec.models.decoder import AuxHiddenStates, Decoder
from batchspec.models.protocol import Model, new_cache


class TargetPass:
    """On the fused path, most of the last layer waits for sampling, so a prompt skips it."""

    def __init__(self, model: Model, pages: int, tokens: int, taps: tuple[int, ...]) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(tokens, *shape, dtype=model.dtype, device=model.device)

        spec = model.spec
        self.cache = new_cache(model, spec, pages)
        self.taps = AuxHiddenStates(taps, zeros(len(taps), spec.hidden))
        self._model, self.capacity = model, tokens
        self._whole = spec.layers in taps  # the drafter reads every token's final state
        self._states, self._mixed = zeros(spec.hidden), zeros(spec.heads * spec.head_dim)

    def run(self, batch: Batch) -> None:
        model, tokens = self._model, len(batch.tokens)
        if not isinstance(model, Decoder):
            self._states[:tokens] = model.forward(batch, self.cache)
        elif self._whole:
            self._states[:tokens] = model.forward(batch, self.cache, self.taps)
        else:
            self._states[:tokens], self._mixed[:tokens] = model.begin(batch, self.cache, self.taps)

    def logits(self, places: Tensor) -> Tensor:
        """After these tokens of the batch."""
        states = self._states[places]
        if isinstance(self._model, Decoder) and not self._whole:
            states = self._model.finish(states, self._mixed[places])
        return self._model.logits(states)
