"""What the launchers need to know about a device."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def num_sms(device: torch.device) -> int:
    """Returns the number of streaming multiprocessors, which is 1 for Triton's interpreter."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def shared_memory(device: torch.device) -> int:
    """Returns the bytes that one program can have. Triton's interpreter is taken for Hopper."""
    if device.type != "cuda":
        return 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)  # Its type stub lacks this field.
    return int(properties.shared_memory_per_block_optin)
