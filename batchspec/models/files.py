"""Reads a checkpoint's safetensors files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError


def read_tensors(files: Iterable[Path], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.offset_keys():
                    if name.startswith(prefix):
                        yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise BatchspecError(f"cannot read the weights in {file}: {error}") from error


def tensor_names(checkpoint: Checkpoint) -> list[str]:
    """A checkpoint with an index needs no download for this. The others are mapped, not read."""
    if index := checkpoint.read_json("model.safetensors.index.json").get("weight_map"):
        return list(index)
    return [name for name, _ in read_tensors(checkpoint.weight_files())]
