"""From a checkpoint or a transformers model to a decoder on its device."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.models.memory import check_fits
from batchspec.models.protocol import Model
from batchspec.models.quantization import check_fp8_support
from batchspec.models.spec import ModelSpec
from batchspec.models.tensors import load_weights, read_tensors, weight_bytes
from batchspec_kernels import REFERENCE, TRITON, Kernels

if TYPE_CHECKING:  # it takes seconds to import
    from transformers import PreTrainedModel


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


def load_model(
    spec: ModelSpec,
    source: "Checkpoint | PreTrainedModel",
    dtype: torch.dtype,
    device: torch.device,
    invariant: bool,
) -> Model:
    """What this device cannot run is refused before any weight is fetched or read."""
    check_fp8_support(spec, dtype, device)
    if spec.wrapped:
        from batchspec.models.hf.load import load_hf, parameters_of

        check_fits(spec, parameters_of(source) * dtype.itemsize, dtype, device)
        with _loading(spec, dtype, device) as kernels:
            return load_hf(spec, source, dtype, device, kernels)
    check_fits(spec, weight_bytes(spec, dtype), dtype, device)
    if isinstance(source, Checkpoint):
        return load_decoder(spec, read_tensors(source.weight_files()), dtype, device, invariant)
    return load_decoder(spec, source.state_dict().items(), dtype, device, invariant)


def load_decoder(
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    invariant: bool,
) -> Decoder:
    with _loading(spec, dtype, device) as kernels:
        return Decoder(spec, load_weights(spec, tensors, dtype, device), kernels, invariant)


@contextmanager
def _loading(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Iterator[Kernels]:
    try:
        with on_device(device):
            yield TRITON if device.type == "cuda" else REFERENCE
    except torch.OutOfMemoryError as error:
        raise BatchspecError(f"{spec.name} does not fit on {device} in {dtype}: {error}") from None
