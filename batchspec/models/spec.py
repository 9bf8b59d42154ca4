"""What is known about a model before its weights are read."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.layers.linear.base import LinearFormat
from batchspec.layers.linear.dense import DenseFormat
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.layers.linear.w4a16 import W4A16Format


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    config: PreTrainedConfig
    vocab: int
    hidden: int
    layers: int
    context: int
    dtype: torch.dtype | None  # the checkpoint's
    fp8: Fp8Format | None = None  # Embeddings, routers and the LM head are never in FP8.
    w4a16: W4A16Format | None = None  # The checkpoint has 4-bit weights.
    fp8_cache: bool = False
    hf_reason: str | None = None  # The model runs on the Transformers backend for this setting.
    checkpoint: Checkpoint | None = None  # It is None for a model in memory.
    # In a split model, every rank holds all KV heads of these layers, since the drafter reads them.
    whole_kv_layers: frozenset[int] = frozenset()

    @property
    def linear_format(self) -> LinearFormat:
        return self.fp8 or self.w4a16 or DenseFormat()


def require_fused(spec: ModelSpec, feature: str) -> None:
    if spec.hf_reason:
        raise BatchspecError(
            f"{feature} needs the fused path, but {spec.name}, with its {spec.hf_reason}, runs on "
            "transformers' own modules"
        )
