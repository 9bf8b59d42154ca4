"""Programmatic dependent launch: on Hopper, a kernel's launch overlaps the end of the one before.

A kernel that is launched with `overlapping` must call `follow` or `begin_pair` before it touches
memory.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def supported(device: torch.device) -> bool:
    compiled = device.type == "cuda" and not triton.knobs.runtime.interpret
    return compiled and torch.cuda.get_device_capability(device) >= (9, 0)


def overlapping(device: torch.device) -> dict[str, bool]:
    """Keyword arguments for a launch."""
    return dict.fromkeys(("OVERLAP", "launch_pdl"), supported(device))


@triton.jit
def follow(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def begin_pair(second, OVERLAP: tl.constexpr):
    """In place of `follow`, for two consecutive kernels that can run at the same time.

    The second starts only once the first has waited, and ends only after the first.
    """
    if OVERLAP:
        if second == 0:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def end_pair(second, OVERLAP: tl.constexpr):
    if OVERLAP:  # noqa: SIM102
        if (second == 1) & (tl.program_id(0) == 0):
            gdc_wait()
