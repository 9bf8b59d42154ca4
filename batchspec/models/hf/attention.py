"""What transformers calls in place of its own attention.

Not every model hands its keyword arguments on to its attention, so a pass reaches the layers
through a `AttentionHook` that belongs to their decoder.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from batchspec.layers.batch import Batch
from batchspec.models.spec import ModelSpec
from batchspec_kernels import Kernels

PAGED, SURVEY = "batchspec_paged", "batchspec_survey"
# Any other tensor that a layer passes to its attention is something that ours would not apply.
_HARMLESS = {"position_ids", "cache_position", "position_embeddings", "token_type_ids"}


class Unsupported(Exception):
    """Its message completes "the model is not supported: "."""


@dataclass(frozen=True)
class Call:
    heads: int
    kv_heads: int
    head_dim: int
    window: int


class Survey:
    """Notes what each layer asks of its attention, which no config key tells for all models."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if extras := {n for n, x in options.items() if isinstance(x, Tensor)} - _HARMLESS:
            what = "sinks" if "s_aux" in extras else ", ".join(sorted(extras))
            raise Unsupported(f"its attention has {what}")
        if not options.get("is_causal", getattr(module, "is_causal", True)):
            raise Unsupported("its attention is not causal")
        if mask is not None and not hasattr(mask, "window"):
            raise Unsupported("its attention has a mask or bias of its own")
        window = options.get("sliding_window") if mask is None else mask.window
        dim = max(q.shape[3], v.shape[3])
        self.calls.append(Call(q.shape[1], k.shape[1], dim + dim % 2, window or 0))
        return v.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])


class Paged:
    """One pass over a flat batch, which the model takes for a single sequence."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels, batch: Batch, cache: Tensor, no_turn: Tensor
    ) -> None:
        self._spec, self._kernels, self._batch, self._cache = spec, kernels, batch, cache
        self._tiles = kernels.plan_attention(
            batch.metadata, spec.heads, spec.kv_heads, spec.head_dim
        )
        # The model has applied its own positions, so keys are stored through an angle of zero.
        self._unturned = (torch.zeros_like(batch.positions), batch.slots, no_turn)
        self._layer = 0

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """The inputs are [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
        spec, kernels, cache = self._spec, self._kernels, self._cache[self._layer]
        window, self._layer = spec.windows[self._layer], self._layer + 1
        qkv = torch.cat([self._widened(x[0].transpose(0, 1)) for x in (q, k, v)], dim=1)
        qkv = qkv.to(v.dtype).contiguous()
        kernels.rope_and_store(qkv, *self._unturned, cache, None, None, 0.0)
        mixed = kernels.paged_attention(
            *(qkv[:, : spec.heads], cache, self._batch.metadata, self._tiles, window),
            scale=options.get("scaling") or q.shape[3] ** -0.5,
            softcap=options.get("softcap") or 0.0,
        )
        return mixed[None, :, :, : v.shape[3]].contiguous()

    def _widened(self, x: Tensor) -> Tensor:
        missing = self._spec.head_dim - x.shape[2]
        return pad(x, (0, missing)) if missing else x


class AttentionHook:
    """It holds a pass only while that runs."""

    def __init__(self, body: nn.Module) -> None:
        self._current: Paged | Survey | None = None
        for module in body.modules():
            vars(module)["batchspec_attention_hook"] = self

    @contextmanager
    def holding(self, attention: Paged | Survey) -> Iterator[None]:
        self._current = attention
        try:
            yield
        finally:
            self._current = None

    def __call__(self, *arguments: Any) -> Tensor:
        assert self._current is not None
        return self._current(*arguments)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return module.batchspec_attention_hook(module, q, k, v, attention_mask, options), None


def _marked_mask(*arguments: Any, local_size: int | None = None, **options: Any) -> Any:
    """The usual mask, which also tells its window."""
    mask: Any = eager_mask(*arguments, local_size=local_size, **options)
    if mask is not None:
        mask.window = local_size
    return mask


# transformers makes no mask for an attention that has registered none.
AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(SURVEY, _attend)
AttentionMaskInterface.register(SURVEY, _marked_mask)
