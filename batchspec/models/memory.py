"""Refuses a model that will not fit, before its weights are fetched or read."""

import psutil
import torch

from batchspec.core.errors import BatchspecError
from batchspec.models.spec import ModelSpec
from batchspec_kernels.device import is_hopper


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def check_fits(spec: ModelSpec, needed: int, dtype: torch.dtype, device: torch.device) -> None:
    """`needed` is the weights' bytes."""
    if needed <= (free := free_bytes(device)):
        return
    advice = ["model.dtype=bfloat16"] * (dtype == torch.float32)
    advice += ["model.quantization=fp8"] * (is_hopper(device) and not (spec.fp8 or spec.wrapped))
    if device.type == "cuda" and free < 0.9 * torch.cuda.mem_get_info(device)[1]:
        advice.append("stopping what else holds this card's memory")
    advice += ["a smaller model", "a card with more memory" if device.type == "cuda" else "a GPU"]
    raise BatchspecError(
        f"{spec.name} does not fit on {device}: its weights need {_size(needed)}, before any KV "
        f"cache, and {_size(free)} are free. Try {', '.join(advice[:-1])} or {advice[-1]}."
    )


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:.1f} GiB)"
