"""Gumbel noise as a stateless hash of (request key, position, token id).

The target and the drafters draw the same noise, which is why drafts cannot change the text.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import libdevice

from batchspec_kernels.device import INTERPRETED


@triton.jit
def _mix(x):
    """MurmurHash3's finaliser, a bijection on uint32."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x):
    """The hardware's log, good to about 1e-7. An exact log would be half the sampler's work."""
    if INTERPRETED:  # noqa: SIM108
        y = tl.log(x)
    else:
        y = libdevice.fast_logf(x)
    return y


@triton.jit
def gumbel(key, position, token):
    """Noise for int32 `token` ids, given a scalar int64 `key` and a scalar `position`."""
    salt = _mix(position.to(tl.uint32) + 1)
    low = _mix(key.to(tl.uint32) + salt)
    high = _mix((key >> 32).to(tl.uint32) ^ salt)
    bits = _mix(_mix(token.to(tl.uint32) ^ low) + high)
    # Winners come from u near 0, where fp32 is dense; the series keeps -log(1 - u) precise there.
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    series = u * (1.0 + u * (0.5 + u * (0.33333334 + u * 0.25)))
    return -_log(tl.where(u < 0.02, series, -_log(1.0 - u)))


def _mix_ref(x: Tensor) -> Tensor:
    # PyTorch has little uint32 arithmetic: int32 wraps alike, and the masks undo sign extension.
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def gumbel_ref(key: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """The reference for `gumbel`. Its three arguments broadcast against each other."""
    salt = _mix_ref(position.int() + 1)
    low = _mix_ref(key.int() + salt)
    high = _mix_ref((key >> 32).int() ^ salt)
    bits = _mix_ref(_mix_ref(token.int() ^ low) + high).long() & 0xFFFFFFFF
    u = ((bits.float() + 0.5) * 2.0**-32).clamp(max=0.99999994)
    return -torch.log(-torch.log1p(-u))
