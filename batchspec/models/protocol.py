"""What the engine and a drafter ask of a model, whichever backend runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.spec import StateSpec, StateView
from batchspec.cache.store import scratch_cache
from batchspec.device.transfer import upload
from batchspec.layers.batch import Batch
from batchspec.models.spec import ModelSpec
from batchspec_kernels import Kernels
from batchspec_kernels.attention.paging import pages_for

BEFORE_FINAL_NORM = -1


@dataclass(frozen=True)
class AuxHiddenStates:
    """Hidden states to copy out for a drafter, numbered as in transformers.

    Number k is the residual stream that enters layer k. The one after the last layer is normalized,
    and BEFORE_FINAL_NORM is the same without the norm.
    """

    layers: tuple[int, ...]
    states: Tensor  # [at least the batch's tokens, len(layers), hidden]

    def offer(self, layer: int, states: Tensor) -> None:
        for column, wanted in enumerate(self.layers):
            if wanted == layer:
                self.states[: len(states), column] = states


class Model(Protocol):
    """A pass has two parts, so that only the tokens that are sampled from need the second."""

    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    states: Sequence[StateSpec]  # what each layer keeps in the cache
    carried_widths: tuple[int, ...]  # of the tensors that `begin` returns
    activation_width: int  # an upper estimate of the values that a pass holds for one token
    syncs: bool  # Its pass waits for the device, which no CUDA graph can do.

    def begin(
        self, batch: Batch, cache: Sequence[StateView], aux: AuxHiddenStates | None = None
    ) -> tuple[Tensor, ...]:
        """Runs all that later tokens depend on. Returns tensors with a row for each token."""
        ...

    def finish(self, *carried: Tensor) -> Tensor:
        """Returns the final states of any rows of what `begin` returned, and may overwrite them."""
        ...

    def logits(self, states: Tensor) -> Tensor: ...


def scratch_batch(
    model: Model, tokens: Tensor, lengths: Sequence[int]
) -> tuple[Batch, list[StateView]]:
    """Returns the batch and the cache for one pass over whole texts, outside the engine."""
    batch = Batch.of_texts(tokens, upload(lengths, np.int64, model.device))
    pages = pages_for(max(lengths))
    return batch, scratch_cache(model.states, len(lengths), pages, model.device, one_pass=True)


def forward(
    model: Model, batch: Batch, cache: Sequence[StateView], aux: AuxHiddenStates | None = None
) -> Tensor:
    """Runs both parts of a pass, and returns every token's final state, [tokens, hidden]."""
    states = model.finish(*(carried := model.begin(batch, cache, aux)))
    if aux:
        aux.offer(BEFORE_FINAL_NORM, carried[0])  # A decoder adds to its residual stream in place.
        aux.offer(model.spec.layers, states)
    return states
