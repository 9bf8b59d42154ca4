"""Which device a job runs on, and how much memory that has free."""

from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from batchspec.core.errors import BatchspecError
from batchspec_kernels import REFERENCE, TRITON, Kernels


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    _, _, index = name.partition(":")
    if int(index or 0) >= count:
        raise BatchspecError(f"engine.device={name}, but PyTorch sees {count} CUDA devices")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise BatchspecError(
            f"{torch.cuda.get_device_name(device)} is older than Ampere, which the Triton kernels "
            "need; engine.device=cpu runs without it"
        )
    return device


def on_device(device: torch.device) -> AbstractContextManager[None]:
    """Triton launches on the current GPU, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def kernels_for(device: torch.device) -> Kernels:
    return TRITON if device.type == "cuda" else REFERENCE


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
