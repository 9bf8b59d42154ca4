"""From a checkpoint or a transformers model to a model on its device."""

from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import torch

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_GPUS
from batchspec.device.choice import free_bytes, kernels_for, on_device
from batchspec.layers.split import WHOLE, Indivisible, Split
from batchspec.models.decoder import load_decoder, outline
from batchspec.models.files import read_tensors
from batchspec.models.protocol import Model
from batchspec.models.quantization import check_fp8_support, with_packed_modules
from batchspec.models.spec import ModelSpec, require_fused
from batchspec_kernels.device import is_hopper

if TYPE_CHECKING:  # It takes seconds to import.
    from transformers import PreTrainedModel

_MOST_SHARE = 0.85  # of a GPU that weights may take, if a useful KV cache is to fit too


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
    split: Split = WHOLE,
) -> Model:
    """What this device cannot run is refused before any weight is fetched or read."""
    check_fp8_support(spec, dtype, device)
    spec = with_packed_modules(spec)
    try:
        with on_device(device):
            if spec.hf_reason:
                from batchspec.models.hf.load import load_hf, parameters_of

                _check_fits(spec, parameters_of(source) * dtype.itemsize, dtype, device)
                return load_hf(spec, source, dtype, device, kernels_for(device))
            _check_fits(spec, outline(spec, dtype, split.size).weight_bytes, dtype, device)
            if isinstance(source, Checkpoint):
                tensors = read_tensors(source.weight_files())
            else:
                tensors = iter(source.state_dict().items())
            return load_decoder(spec, tensors, dtype, device, kernels_for(device), invariant, split)
    except torch.OutOfMemoryError as error:
        raise BatchspecError(f"{spec.name} does not fit on {device} in {dtype}: {error}") from None


def check_ranks(spec: ModelSpec, dtype: torch.dtype, ranks: int) -> None:
    """Refuses a count that cannot divide the model, and names those that can."""
    if ranks == 1:
        return
    require_fused(spec, f"engine.gpus={ranks}")
    spec = with_packed_modules(spec)
    outline(spec, dtype)  # What fails for any count is reported as it is.
    try:
        outline(spec, dtype, ranks)
    except BatchspecError as error:
        cause = f"cannot divide {error}" if isinstance(error, Indivisible) else f"fails ({error})"
        counts = ", ".join(map(str, _rank_bytes(spec, dtype)))
        raise BatchspecError(
            f"engine.gpus={ranks} {cause}. {spec.name} runs with these counts: {counts}"
        ) from None


def _rank_bytes(spec: ModelSpec, dtype: torch.dtype) -> dict[int, int]:
    """Returns the bytes of rank 0's weights, for each count that divides the model."""
    sizes = {}
    for ranks in range(1, MAX_GPUS + 1):
        with suppress(BatchspecError):
            sizes[ranks] = outline(spec, dtype, ranks).weight_bytes
    return sizes


def _check_fits(spec: ModelSpec, needed: int, dtype: torch.dtype, device: torch.device) -> None:
    """`needed` is the weights' bytes."""
    if needed <= (free := free_bytes(device)):
        return
    advice = ["model.dtype=bfloat16"] * (dtype == torch.float32)
    may_shrink = is_hopper(device) and not (spec.fp8 or spec.w4a16 or spec.hf_reason)
    advice += ["model.quantization=fp8"] * may_shrink
    if device.type == "cuda" and not spec.hf_reason:
        enough = (n for n, size in _rank_bytes(spec, dtype).items() if size <= _MOST_SHARE * free)
        advice[:0] = [f"engine.gpus={ranks}" for ranks in islice(enough, 1)]
    if device.type == "cuda" and free < 0.9 * torch.cuda.mem_get_info(device)[1]:
        advice.append("stopping what else holds this GPU's memory")
    advice += ["a smaller model", "a GPU with more memory" if device.type == "cuda" else "a GPU"]
    raise BatchspecError(
        f"{spec.name} does not fit on {device}: its weights need {_size(needed)}, before any KV "
        f"cache, and {_size(free)} are free. Try {', '.join(advice[:-1])} or {advice[-1]}."
    )


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:.1f} GiB)"
