"""Copies between the host and the device that never wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """Queue a copy. PyTorch keeps the pinned buffer from reuse until the copy has ended."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """Queue a copy, which may be read once the device has passed this point."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)
