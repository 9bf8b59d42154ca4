"""From a checkpoint's files to a decoder's weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.models.blanks import Blanks
from batchspec.models.names import usual_names
from batchspec.models.spec import ModelSpec
from batchspec.models.weights import Layer, Linear, Weights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.offset_keys():
                    yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise BatchspecError(f"cannot read the weights in {file}: {error}") from error


def load_weights(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, device: torch.device
) -> Weights:
    blank = _blank_weights(spec, blanks := Blanks(spec.name, dtype, device))
    embedding, head = blank.embedding, blank.head.weight
    # A tied checkpoint may store either name or both; two different tensors are both honoured.
    blanks.fill(usual_names(spec, tensors), optional=(_EMBEDDING, _HEAD) if spec.tied else ())
    if _EMBEDDING in blanks.unfilled:
        blanks.require({_HEAD})
        embedding = head
    elif _HEAD in blanks.unfilled or (spec.tied and torch.equal(head, embedding)):
        head = embedding
    return Weights(embedding, blank.layers, blank.norm, Linear(head))


def weight_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    blank = _blank_weights(spec, blanks := Blanks(spec.name, dtype, torch.device("meta")))
    return blanks.nbytes - blank.embedding.nbytes * spec.tied


def _blank_weights(spec: ModelSpec, blanks: Blanks) -> Weights:
    def layer(index: int) -> Layer:
        experts = spec.experts if spec.experts and index in spec.experts.layers else None
        return blanks.layer(f"model.layers.{index}", spec, experts=experts)

    return Weights(
        layers=tuple(map(layer, range(spec.layers))),
        norm=blanks.weight("model.norm", spec.hidden),
        embedding=blanks.weight("model.embed_tokens", spec.vocab, spec.hidden),
        head=Linear(blanks.weight("lm_head", spec.vocab, spec.hidden)),
    )
