"""Reads a checkpoint's safetensors files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchspec.core.errors import BatchspecError


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.offset_keys():
                    yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise BatchspecError(f"cannot read the weights in {file}: {error}") from error
