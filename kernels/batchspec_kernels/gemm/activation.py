"""The SwiGLU gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_BLOCK = 1024


@triton.jit
def gated(gate, up):
    wide = gate.to(tl.float32)
    return (wide * tl.sigmoid(wide) * up.to(tl.float32)).to(up.dtype)


@triton.jit
def _silu_mul(gate_up_ptr, out_ptr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = lane < SIZE
    gate = tl.load(gate_up_ptr + token * 2 * SIZE + lane, mask=inside, other=0.0)
    up = tl.load(gate_up_ptr + token * 2 * SIZE + SIZE + lane, mask=inside, other=0.0)
    tl.store(out_ptr + token * SIZE + lane, gated(gate, up), mask=inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where `gate_up` [tokens, 2 * size] holds the two side by side."""
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _silu_mul[(tokens, triton.cdiv(size, _BLOCK))](
        gate_up, out, size, _BLOCK, **pdl_kwargs(out.device)
    )
    return out


def silu_mul_ref(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)
