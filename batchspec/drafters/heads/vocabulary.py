"""A head's two ends, the embedding and the LM head. Each is its own, or else the target's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import require_same
from batchspec.drafters.heads.files import HeadFiles
from batchspec.layers.weights import WeightLoader
from batchspec.models.decoder import Decoder

_MAPS = ("d2t", "t2d")


class TargetVocabulary:
    def __init__(self, target: Decoder) -> None:
        self.embedding, self._lm_head = target.embedding, target.lm_head.weight
        # [logits] int32 has each logit's token id. It is None if those are the logits' indices.
        self.ids: Tensor | None = None

    def logits(self, states: Tensor) -> Tensor:
        return states @ self._lm_head.T


class Vocabulary(TargetVocabulary):
    def __init__(
        self,
        files: HeadFiles,
        weights: WeightLoader,
        hidden: int,
        target: Decoder,
        needs_lm_head: bool,
        embedding: str | None = None,  # the name of an embedding that the head must have
    ) -> None:
        spec, name = target.spec, f"{embedding or 'embed_tokens'}.weight"
        self.size = files.config.size("draft_vocab_size", spec.vocab)
        own_head = needs_lm_head or self.size != spec.vocab or "lm_head.weight" in files.tensors
        own_embedding = bool(embedding) or name in files.tensors
        if not (own_head and own_embedding):
            require_same(files.config, "hidden_size", hidden, spec.hidden, spec)
        super().__init__(target)
        if own_embedding:
            self.embedding = weights.tensor(name, spec.vocab, hidden)
        if own_head:
            self._lm_head = weights.tensor("lm_head.weight", self.size, hidden)
        ids = _token_ids(files, self.size, spec.vocab)
        self.ids = None if ids is None else ids.to(weights.device)
        if weights.device.type != "meta":
            weights.after_loading(lambda: self._share(target))

    def _share(self, target: Decoder) -> None:
        """Many checkpoints hold copies of the target's tensors, which need no memory twice."""
        if torch.equal(self.embedding, target.embedding):
            self.embedding = target.embedding
        if torch.equal(self._lm_head, target.lm_head.weight):
            self._lm_head = target.lm_head.weight


def weights_of(files: HeadFiles) -> Iterator[tuple[str, Tensor]]:
    """Returns the tensors without the maps between vocabularies."""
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
