"""From a checkpoint or a transformers model to a decoder on its device."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from batchspec.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec.models.weights import load_weights
from batchspec_kernels import TRITON, TWINS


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


def choose_dtype(name: str, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    if spec.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise BatchspecError(f"the config of {spec.name} names no usable dtype; set model.dtype")
    return spec.dtype


def load_decoder(
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    invariant: bool,
) -> Decoder:
    try:
        weights = load_weights(spec, tensors, dtype, device)
        return Decoder(spec, weights, TRITON if device.type == "cuda" else TWINS, invariant)
    except torch.OutOfMemoryError as error:
        raise BatchspecError(f"{spec.name} does not fit on {device} in {dtype}: {error}") from None
