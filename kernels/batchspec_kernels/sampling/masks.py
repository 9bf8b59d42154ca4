"""Applies a grammar's token bitmask: each token that it forbids gets a logit of -inf."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOGITS = 4096  # logits per program


@triton.jit
def _mask_logits(
    logits_ptr,
    masks_ptr,
    masked_ptr,
    STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    node, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.load(masked_ptr + node) != 0:
        word = tl.load(masks_ptr + node * WORDS + token // 32, token < VOCAB, -1)
        tl.store(logits_ptr + node * STRIDE + token, float("-inf"), (word >> token % 32) & 1 == 0)


def mask_logits(
    logits: Tensor,  # [nodes, vocab], changed in place; nodes may be strided
    masks: Tensor,  # [nodes, at least vocab / 32] int32: bit t % 32 of word t // 32 allows token t
    masked: Tensor,  # [nodes] int32; 0 leaves a node alone
) -> None:
    nodes, vocab = logits.shape
    _mask_logits[(nodes, triton.cdiv(vocab, _LOGITS))](
        logits, masks, masked, logits.stride(0), masks.stride(0), vocab, _LOGITS, num_warps=8
    )


def mask_logits_ref(logits: Tensor, masks: Tensor, masked: Tensor) -> None:
    shifts = torch.arange(32, dtype=torch.int32, device=masks.device)
    banned = (masks[:, :, None] >> shifts & 1 == 0).flatten(1)[:, : logits.shape[1]]
    logits.masked_fill_(banned & (masked != 0)[:, None], -torch.inf)
