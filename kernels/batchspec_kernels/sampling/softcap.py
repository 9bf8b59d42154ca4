"""Soft-capping of a model's final logits, in one pass over them."""

import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_BLOCK = 4096


@triton.jit
def _softcap_logits(logits_ptr, cap, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ptrs = logits_ptr + tl.program_id(0).to(tl.int64) * VOCAB + token
    x = tl.load(ptrs, token < VOCAB, 0.0).to(tl.float32)
    tanh = 1 - 2 / (tl.exp(x * (2 / cap)) + 1)
    tl.store(ptrs, (cap * tanh).to(logits_ptr.dtype.element_ty), token < VOCAB)


def softcap_logits(logits: Tensor, cap: float) -> None:
    """Replaces each x of `logits` [rows, vocab] by cap * tanh(x / cap)."""
    rows, vocab = logits.shape
    _softcap_logits[(rows, triton.cdiv(vocab, _BLOCK))](
        logits, cap, vocab, _BLOCK, **pdl_kwargs(logits.device)
    )


def softcap_logits_ref(logits: Tensor, cap: float) -> None:
    logits.copy_(cap * (logits.float() / cap).tanh())
