"""Attention with gradients, for the heads in training."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from batchspec.device.transfer import upload
from batchspec.training.teacher import TeacherBatch


def masked_attention(queries: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
    """Returns [rows, queries, heads * head_dim].

    `queries` is [rows, queries, heads, head_dim], `kv` is [rows, keys, 2, kv_heads, head_dim], and
    `visible` is [rows, queries, keys].
    """
    group = queries.shape[2] // kv.shape[3]
    keys, values = kv.to(queries.dtype).repeat_interleave(group, 3).permute(2, 0, 3, 1, 4)
    # cuDNN's kernels are left out, since they are compiled anew for every length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends):
        mixed = scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, visible[:, None]
        )
    return mixed.transpose(1, 2).flatten(2)


class ChainAttention:
    """An anchor's chain attends to the text up to its root, and then to its own drafts.

    Both together are at most `window` positions. This is the reference, with one dense mask.
    """

    def __init__(self, teacher: TeacherBatch, text: Tensor, window: int) -> None:
        """`text` is the KV of the batch's tokens, [rows, length, 2, kv_heads, head_dim]."""
        self._teacher, self._text, self._window = teacher, text, window

    def __call__(self, queries: Tensor, drafts: list[Tensor]) -> Tensor:
        """Each of `drafts` is the KV of one level, with an entry for each anchor."""
        roots, device = self._teacher.roots, queries.device
        behind = roots[:, :, None] - torch.arange(self._text.shape[1], device=device)
        text = (behind >= 0) & (behind < self._window - len(drafts))
        own = torch.eye(roots.shape[1], dtype=torch.bool, device=device).expand(len(roots), -1, -1)
        visible = torch.cat([text, *[own] * len(drafts)], 2)
        return masked_attention(queries, torch.cat([self._text, *drafts], 1), visible)


class FlashChainAttention(ChainAttention):
    """FlashAttention reads the text, and its result is merged with the drafts by log-sum-exp."""

    def __init__(self, teacher: TeacherBatch, text: Tensor, window: int) -> None:
        (rows, anchors), length, device = teacher.roots.shape, text.shape[1], text.device
        # FlashAttention aligns a row's last query with its last key, so each row's keys end at the
        # root of its last anchor, counting the anchors that are padding.
        counts = [each.first - each.start + anchors - 1 for each in teacher.windows]
        places = [row * length + np.arange(n).clip(max=length - 1) for row, n in enumerate(counts)]
        packed = text.flatten(0, 1).index_select(
            0, upload(np.concatenate(places), np.int64, device)
        )
        super().__init__(teacher, packed, window)  # The KV is now [keys, 2, kv_heads, head_dim].
        cu_seqlens_q = upload([anchors * row for row in range(rows + 1)], np.int32, device)
        cu_seqlens_k = upload([0, *accumulate(counts)], np.int32, device)
        self._bounds = (cu_seqlens_q, cu_seqlens_k, anchors, max(counts))

    def __call__(self, queries: Tensor, drafts: list[Tensor]) -> Tensor:
        flash = _Flash(self._bounds, self._window - len(drafts))
        inputs = (queries.flatten(0, 1), *self._text.unbind(1))
        with torch.no_grad():
            mixed, lse = flash.forward(*inputs)
        if drafts:
            mixed, lse = _merge(mixed, lse, inputs[0], torch.stack(drafts).flatten(1, 2))
        merged: Tensor = _TextGradient.apply(flash, mixed, lse.detach(), *inputs)
        return merged.view_as(queries).flatten(2)


def has_flash_attention(head_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda" or head_dim % 8:  # PyTorch's own check expects heads to be padded.
        return False
    heads = torch.empty(1, 1, 1, head_dim, dtype=dtype, device=device, requires_grad=True)
    return can_use_flash_attention(SDPAParams(heads, heads, heads, None, 0.0, False, False))


def chain_attention(teacher: TeacherBatch, text: Tensor, window: int) -> ChainAttention:
    flash = has_flash_attention(text.shape[-1], text.dtype, text.device)
    return (FlashChainAttention if flash else ChainAttention)(teacher, text, window)


@dataclass(frozen=True)
class _Flash:
    """PyTorch's FlashAttention operators, causal within a window, on [tokens, heads, head_dim].

    PyTorch's public attention functions give no gradient for the log-sum-exp, which a merge needs.
    """

    # These are FlashAttention's cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k.
    bounds: tuple[Tensor, Tensor, int, int]
    window: int

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log-sum-exp [heads, tokens]."""
        mixed, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *self.bounds, 0.0, True, False, **self._sides
        )
        return mixed, lse

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """`saved` is the queries, keys and values, and then what `forward` returns."""
        no_dropout = gradient.new_empty(2, dtype=torch.uint64)
        return tuple(
            torch.ops.aten._flash_attention_backward(
                gradient, *saved, *self.bounds, 0.0, True, no_dropout, no_dropout, **self._sides
            )
        )

    @property
    def _sides(self) -> dict[str, int]:
        return {"window_size_left": self.window - 1, "window_size_right": 0}


def _merge(mixed: Tensor, lse: Tensor, queries: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and log-sum-exp over the text and each query's own drafts together.

    `drafts` is their KV, [levels, tokens, 2, kv_heads, head_dim].
    """
    tokens, heads, head_dim = queries.shape
    grouped = (tokens, drafts.shape[3], -1, head_dim)
    keys, values = drafts[:, :, :, :, None].float().unbind(2)
    own = (queries.view(grouped) * keys).sum(-1, keepdim=True) * head_dim**-0.5
    scores = torch.cat([lse.T.reshape(1, *own.shape[1:]), own])
    weights = scores.softmax(0)
    merged = weights[0] * mixed.view(grouped) + (weights[1:] * values).sum(0)
    total = scores.logsumexp(0).view(tokens, heads).T.contiguous()
    return merged.view_as(queries).to(queries.dtype), total


class _TextGradient(torch.autograd.Function):
    """Returns the merged output as it is, and adds the gradient that flows through the text.

    Given the output and log-sum-exp of a whole softmax, FlashAttention's backward pass is exact
    for any part of its keys. Autograd covers the other part, the drafts.
    """

    @staticmethod
    def forward(context: Any, flash: _Flash, mixed: Tensor, lse: Tensor, *inputs: Tensor) -> Tensor:
        context.flash = flash
        context.save_for_backward(*inputs, mixed, lse)
        return mixed.view_as(mixed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.flash.backward(gradient.contiguous(), *context.saved_tensors)
        return None, gradient, None, *gradients
