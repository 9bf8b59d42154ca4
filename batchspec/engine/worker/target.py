"""The target's pass over a step, and the buffers that carry its results to sampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchspec.cache.spec import StateView
from batchspec.layers.batch import Batch
from batchspec.models.protocol import BEFORE_FINAL_NORM, AuxHiddenStates, Model, forward


class TargetPass:
    """The end of the pass waits for sampling, so most tokens of a prompt skip it."""

    def __init__(
        self,
        model: Model,
        cache: Sequence[StateView],
        tokens: int,
        aux_layers: tuple[int, ...],
        whole: bool,
    ) -> None:
        """With `whole`, nothing waits: other ranks take part in the end, and do not sample."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(tokens, *shape, dtype=model.dtype, device=model.device)

        hidden = model.spec.hidden
        self.aux = AuxHiddenStates(aux_layers, zeros(len(aux_layers), hidden))
        self._model, self._cache, self.capacity = model, cache, tokens
        # A drafter may also read every final state.
        self._whole = whole or not {model.spec.layers, BEFORE_FINAL_NORM}.isdisjoint(aux_layers)
        self._carried = [zeros(n) for n in ((hidden,) if self._whole else model.carried_widths)]

    def run(self, batch: Batch) -> None:
        model, cache, aux = self._model, self._cache, self.aux
        parts = (
            (forward(model, batch, cache, aux),) if self._whole else model.begin(batch, cache, aux)
        )
        for buffer, part in zip(self._carried, parts, strict=True):
            buffer[: len(part)] = part

    def logits(self, batch_indices: Tensor) -> Tensor:
        """Returns the logits that follow these tokens of the batch."""
        parts = [buffer[batch_indices] for buffer in self._carried]
        return self._model.logits(parts[0] if self._whole else self._model.finish(*parts))
