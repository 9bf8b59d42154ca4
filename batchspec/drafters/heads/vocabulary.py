"""A head's two ends, the embedding and the output layer: its own, or else the target's."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import require_same
from batchspec.drafters.heads.files import HeadFiles
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec

_MAPS = ("d2t", "t2d")


@dataclass(frozen=True)
class Vocabulary:
    embedding: Tensor  # [target vocab, hidden]
    head: Tensor  # [draft vocab, hidden]
    ids: Tensor | None  # [draft vocab] int32: each row's token id; None if the two are the same

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.head.T


@dataclass(frozen=True)
class StoredVocabulary:
    """What a checkpoint holds of its vocabulary."""

    size: int
    embedding: Tensor | None
    head: Tensor | None
    ids: Tensor | None

    def joined_to(self, target: Decoder) -> Vocabulary:
        theirs, embedding = target.weights, self.embedding
        if embedding is None or torch.equal(embedding, theirs.embedding):
            embedding = theirs.embedding
        head = self.head
        if head is None or torch.equal(head, theirs.head.weight):
            head = theirs.head.weight
        return Vocabulary(embedding, head, None if self.ids is None else self.ids.to(target.device))


def read_vocabulary(
    files: HeadFiles,
    blanks: Blanks,
    spec: ModelSpec,
    target: ModelSpec,
    *,
    needs_head: bool,
    needs_embedding: bool = False,
    embedding: str = "embed_tokens",
) -> StoredVocabulary:
    size = files.config.size("draft_vocab_size", target.vocab)
    own_head = needs_head or size != target.vocab or "lm_head.weight" in files.tensors
    own_embedding = needs_embedding or f"{embedding}.weight" in files.tensors
    if not (own_head and own_embedding):
        require_same(files.config, "hidden_size", spec.hidden, target.hidden, target)
    return StoredVocabulary(
        size,
        blanks.weight(embedding, target.vocab, spec.hidden) if own_embedding else None,
        blanks.weight("lm_head", size, spec.hidden) if own_head else None,
        _token_ids(files, size, target.vocab),
    )


def weights_of(files: HeadFiles) -> Iterator[tuple[str, Tensor]]:
    """The tensors without the maps between vocabularies."""
    return ((name, tensor) for name, tensor in files.tensors.items() if name not in _MAPS)


def _token_ids(files: HeadFiles, size: int, vocab: int) -> Tensor | None:
    if size == vocab and not any(name in files.tensors for name in _MAPS):
        return None
    for name, length in zip(_MAPS, (size, vocab), strict=True):
        if name not in files.tensors:
            raise BatchspecError(f"{files.name} lacks the tensor {name}")
        if (tensor := files.tensors[name]).shape != (length,) or tensor.is_floating_point():
            raise BatchspecError(
                f"{files.name}: {name} is {tensor.dtype} of shape {list(tensor.shape)}, "
                f"but the config implies {length} whole numbers"
            )
    offsets, marked = (files.tensors[name] for name in _MAPS)
    if size == vocab and not offsets.any():
        return None
    ids = torch.arange(size, device=offsets.device) + offsets
    if not torch.equal(ids.sort().values, marked.nonzero()[:, 0]):
        raise BatchspecError(f"{files.name}: the offsets in d2t do not give the tokens in t2d")
    return ids.int()
