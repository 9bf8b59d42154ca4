"""The gate of a gated MLP: SwiGLU, GeGLU, or gpt-oss's clamped SwiGLU."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import gelu, silu

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702  # of "clamped_swiglu"
_LIMIT, _ALPHA = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_ALPHA)
_BLOCK = 1024


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    x = gate.to(tl.float32)
    if ACTIVATION == "silu":
        logit = x
    elif ACTIVATION == "clamped_swiglu":  # A NaN must survive, so that its row is seen to fail.
        x = tl.minimum(x, _LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up.to(tl.float32), -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1
        logit = x * _ALPHA
    else:  # (1 + tanh(y)) / 2 is sigmoid(2 y), and GELU's y is sqrt(2 / pi) (x + 0.044715 x ** 3).
        logit = x * tl.fma(x * x, 0.07135481627260025, 1.5957691216057308)
    return (x * tl.sigmoid(logit) * up.to(tl.float32)).to(gate.dtype)


@triton.jit
def _act_and_mul(
    gate_up_ptr,
    out_ptr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = lane < SIZE
    gate = tl.load(gate_up_ptr + token * 2 * SIZE + lane, mask=inside, other=0.0)
    up = tl.load(gate_up_ptr + token * 2 * SIZE + SIZE + lane, mask=inside, other=0.0)
    tl.store(out_ptr + token * SIZE + lane, gated(gate, up, ACTIVATION), mask=inside)


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    """Returns activation(gate) * up. `gate_up` [tokens, 2 * size] holds the two side by side."""
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _act_and_mul[(tokens, triton.cdiv(size, _BLOCK))](
        gate_up, out, size, _BLOCK, activation, **pdl_kwargs(out.device)
    )
    return out


def act_and_mul_ref(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    if activation == "clamped_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        gate = gate * (SWIGLU_ALPHA * gate).sigmoid()
    else:
        gate = silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")
    return (gate * up).to(gate_up.dtype)
