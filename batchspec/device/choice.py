"""Which device a job runs on, and how much memory that has free."""

import os
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from batchspec.core.errors import BatchspecError
from batchspec.core.retry import one_line
from batchspec_kernels import REFERENCE, TRITON, Kernels


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name != "auto":
            raise BatchspecError(
                f"engine.device={name}, but PyTorch sees 0 CUDA devices: {_why_no_cuda()}"
            )
        if evidence := _given_gpu():
            raise BatchspecError(
                f"this process has a GPU ({evidence}), but PyTorch cannot use it: "
                f"{_why_no_cuda()}. To run without it, set engine.device=cpu"
            )
        return torch.device("cpu")
    count = torch.cuda.device_count()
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


def _given_gpu() -> str | None:
    """Says what shows that this process was meant to have a GPU, if anything does."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1", "NoDevFiles"):
        return None  # The user or Slurm has hidden every GPU.
    if visible:
        return f"CUDA_VISIBLE_DEVICES={visible}"
    for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):  # Each lists device numbers.
        if os.environ.get(name):
            return f"{name}={os.environ[name]}"
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "0")) not in ("", "0"):
        return f"SLURM_GPUS_ON_NODE={count}"
    # PyTorch counts through NVML, which works even if the driver is too old for CUDA.
    return "the NVIDIA driver lists one" if torch.cuda.device_count() else None


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    needs = f"PyTorch {torch.__version__} needs a driver for CUDA {torch.version.cuda}"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f"{one_line(error).rstrip('.')} ({needs})"
    return needs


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
