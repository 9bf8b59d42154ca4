"""Programmatic dependent launch (PDL): on Hopper, a launch overlaps the end of the one before.

A kernel that is launched with `pdl_kwargs` must call `pdl_wait` or `pdl_begin_pair` before it
touches memory.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from batchspec_kernels.device import INTERPRETED


@cache
def supported(device: torch.device) -> bool:
    compiled = device.type == "cuda" and not INTERPRETED
    return compiled and torch.cuda.get_device_capability(device) >= (9, 0)


def pdl_kwargs(device: torch.device) -> dict[str, bool]:
    """Returns the keyword arguments for a launch."""
    return dict.fromkeys(("PDL", "launch_pdl"), supported(device))


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def pdl_begin_pair(second, PDL: tl.constexpr):
    """Two consecutive kernels that can run at the same time call this in place of `pdl_wait`.

    The second starts only once the first has waited, and ends only after the first.
    """
    if PDL:
        if second == 0:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_end_pair(second, PDL: tl.constexpr):
    if PDL:  # noqa: SIM102
        if (second == 1) & (tl.program_id(0) == 0):
            gdc_wait()
