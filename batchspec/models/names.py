"""Brings the tensors of differently written checkpoints to one set of names."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor

from batchspec.models.spec import ModelSpec

_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Inputs get a scale for each token as they come, and an FP8 cache has none.
_UNUSED_SCALES = (".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")


def usual_names(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """As in a published Qwen3-MoE checkpoint, which has three tensors for each expert."""
    for name, tensor in tensors:
        if spec.fp8 and spec.fp8.stored and name.endswith(_UNUSED_SCALES):
            continue
        if spec.experts:
            name = name.replace(".block_sparse_moe.", ".mlp.")
            name = re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _MIXTRAL[match[0]], name)
        owner, _, kind = name.rpartition(".")
        if owner.endswith(".experts") and kind in ("gate_up_proj", "down_proj"):  # as in memory
            parts = ("down",) if kind == "down_proj" else ("gate", "up")
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=False):
                    yield f"{owner}.{index}.{part}_proj.weight", weight
        else:
            yield name, tensor
