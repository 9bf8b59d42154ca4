"""What the engine and a drafter ask of a decoder, whichever path it takes."""

from typing import Protocol

import torch
from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec.models.spec import ModelSpec
from batchspec_kernels import Kernels


class Model(Protocol):
    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Write the batch's KV to `cache` and return its final states, [tokens, hidden]."""

    def logits(self, states: Tensor) -> Tensor: ...


def new_cache(model: Model, spec: ModelSpec | None, pages: int) -> Tensor:
    """For the model, or a drafter of it. It is read only where it has been written."""
    shape, dtype = (
        (spec.cache_shape(pages), spec.cache_dtype(model.dtype)) if spec else ((0,), None)
    )
    return torch.empty(shape, dtype=dtype or model.dtype, device=model.device)
