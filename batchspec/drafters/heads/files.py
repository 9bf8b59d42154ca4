"""A draft head's config and tensors, as its publisher saved them."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchspec.core.checkpoint import PICKLED_WEIGHTS, Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.models.files import read_tensors

Value = TypeVar("Value")

_LARGEST_SIZE = 2**20
_EAGLE_MODULES = ("fc.", "fusion_fc.", "midlayer.", "layers.", "transformer.self_attn.")


@dataclass(frozen=True)
class Config:
    """Typed reads of a config.json. Null counts as absent."""

    name: str  # the head's
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key is required."""
        value: Any = self.values[key] if key in self else default
        if value is None:
            raise BatchspecError(f"the config of {self.name} lacks {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise BatchspecError(f"{self.name}: {key}={value!r} is not of type {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not 1 <= (value := self.get(key, int, default)) <= _LARGEST_SIZE:
            raise BatchspecError(f"{self.name}: {key}={value} is not a size")
        return value

    def block(self, key: str) -> "Config":
        return Config(self.name, self.get(key, dict, {}))

    def with_block(self, key: str) -> "Config":
        """Publishers keep the same settings at the top or in a block."""
        nested = {k: value for k, value in self.block(key).values.items() if value is not None}
        return Config(self.name, {**self.values, **nested})

    @property
    def architectures(self) -> str:
        return ", ".join(map(str, self.get("architectures", list, [])))


@dataclass(frozen=True)
class HeadFiles:
    config: Config
    tensors: Mapping[str, Tensor]  # on the host, mapped from the file where it allows that

    @classmethod
    def read(cls, name: str) -> "HeadFiles":
        checkpoint = Checkpoint.find(name)
        files = checkpoint.weight_files(pickled=True)
        pickled = files[0].name == PICKLED_WEIGHTS
        tensors = _unpickle(files[0]) if pickled else dict(read_tensors(files))
        return cls(Config(name, checkpoint.read_json("config.json")), tensors)

    @property
    def name(self) -> str:
        return self.config.name

    def has_suffix(self, suffixes: tuple[str, ...]) -> bool:
        return any(name.endswith(suffixes) for name in self.tensors)

    @property
    def drafter(self) -> str:
        """The `drafter=` option that these tensors are for."""
        if "backbone_hidden_size" in self.config:
            return "assistant"
        if any(".cross_attn." in name for name in self.tensors):
            return "glide"
        if not any(name.startswith(_EAGLE_MODULES) for name in self.tensors):
            return "model"
        blocks = "hidden_norm.weight" in self.tensors or "block_size" in self.config
        return "dflash" if blocks else "eagle"


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:  # Its message advises turning the safeguard off.
        raise BatchspecError(f"{path} holds more than tensors, and is not unpickled") from None
    except Exception as error:  # A damaged archive fails in many ways.
        raise BatchspecError(f"cannot read the weights in {path}: {error!r}") from error
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise BatchspecError(f"{path} does not map names to tensors")
    return {str(name): tensor.detach() for name, tensor in content.items()}
