"""What transformers calls in place of its own attention.

Not every model hands its keyword arguments on to its attention, so a pass reaches the layers
through an `AttentionHook` that belongs to their decoder.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from batchspec.cache.spec import KVSpec, StateSpec, StateView
from batchspec.layers.attention import AttentionSpec, attend
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.attention.paging import PagedKV

PAGED, SURVEY = "batchspec_paged", "batchspec_survey"
# Any other tensor that a layer passes to its attention is something that ours would not apply.
_HARMLESS = {"position_ids", "cache_position", "position_embeddings", "token_type_ids"}


class Unsupported(Exception):
    """Its message completes "the model is not supported: "."""


class Survey:
    """Notes what each layer asks of its attention, which no config key tells for all models."""

    def __init__(self) -> None:
        self.calls: list[AttentionSpec] = []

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
        self.calls.append(
            AttentionSpec(
                heads=q.shape[1], kv_heads=k.shape[1], head_dim=dim + dim % 2, window=window or 0
            )
        )
        return v.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])


class Paged:
    """One pass over a flat batch, which the model takes for a single sequence."""

    def __init__(
        self,
        states: Sequence[StateSpec],
        kernels: Kernels,
        batch: Batch,
        cache: Sequence[StateView],
    ) -> None:
        self._kernels, self._batch = kernels, batch
        self._layers = zip(states, cache, strict=True)

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """The inputs are [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
        (state, cache), batch = next(self._layers), self._batch
        assert isinstance(state, KVSpec) and isinstance(cache, PagedKV)
        heads = [_widened(x[0].transpose(0, 1), state.head_dim) for x in (q, k, v)]
        qkv = torch.cat(heads, dim=1).to(v.dtype).contiguous()
        # The model has applied its own positions, so nothing is rotated here.
        places = (batch.positions, batch.req_indices, batch.kv_indices)
        self._kernels.rope_and_store(qkv, *places, None, cache)
        mixed = attend(
            self._kernels,
            qkv[:, : q.shape[1]],
            batch,
            cache,
            state.window,
            scale=options.get("scaling") or q.shape[3] ** -0.5,
            softcap=options.get("softcap") or 0.0,
        )
        return mixed[None, :, :, : v.shape[3]].contiguous()


def _widened(x: Tensor, head_dim: int) -> Tensor:
    missing = head_dim - x.shape[2]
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
    """Returns the usual mask, which also tells its window."""
    mask: Any = eager_mask(*arguments, local_size=local_size, **options)
    if mask is not None:
        mask.window = local_size
    return mask


# transformers makes no mask for an attention that has registered none.
AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(SURVEY, _attend)
AttentionMaskInterface.register(SURVEY, _marked_mask)
