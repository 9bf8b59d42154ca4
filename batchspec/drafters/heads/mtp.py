"""A checkpoint's own multi-token prediction (MTP) head, made of one more of its family's layers.

It has EAGLE's form. The head's token i joins the target's final state at position i to the
embedding of token i + 1, and predicts token i + 2 through the target's LM head.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from batchspec.drafters.heads.vocabulary import TargetVocabulary
from batchspec.layers.attention import Attention
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.decoder_layer import DecoderLayer
from batchspec.layers.linear.base import Activations, LinearSpec
from batchspec.layers.linear.fp8 import ALIGNMENT, Fp8Format
from batchspec.layers.norm import ResidualStream
from batchspec.layers.weights import WeightLoader
from batchspec.models.decoder import Decoder
from batchspec.models.registry import family_of
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.device import is_hopper

PREFIX = "mtp."
_QUANTIZED_ROWS = 16384  # at a time, which bounds the memory that quantizing takes


class _Fp8Vocabulary(TargetVocabulary):
    """Most of a draft's time goes into reading the LM head, so drafts read a copy in FP8."""

    def __init__(self, target: Decoder) -> None:
        super().__init__(target)
        weights = WeightLoader(target.spec.name, target.dtype, target.device)
        build = LayerBuilder(weights, target.kernels, target.spec.context, Fp8Format())
        parts = {f"lm_head.{i}": x for i, x in enumerate(self._lm_head.split(_QUANTIZED_ROWS))}
        outputs = {name: len(part) for name, part in parts.items()}
        self._fp8 = build.linear(LinearSpec(outputs, target.spec.hidden))
        weights.load((f"{name}.weight", part) for name, part in parts.items())
        build.calibrate()

    @staticmethod
    def suits(target: Decoder) -> bool:
        aligned = target.spec.vocab % ALIGNMENT == target.spec.hidden % ALIGNMENT == 0
        return aligned and target.dtype != torch.float32 and is_hopper(target.device)

    def logits(self, states: Tensor) -> Tensor:
        return self._fp8(states)


class MtpHead:
    def __init__(self, target: Decoder, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """`tensors` are those of the checkpoint whose names begin with PREFIX."""
        spec, family = target.spec, family_of(target.spec.config)
        config, hidden = spec.config.get_text_config(), spec.hidden
        weights = WeightLoader(f"the MTP head of {spec.name}", target.dtype, target.device)
        build = LayerBuilder(weights, target.kernels, spec.context, spec.linear_format)
        assert family.mtp_layer is not None
        layer = family.mtp_layer(build, "mtp.layers.0", config)
        assert isinstance(layer.mixer, Attention)
        self.layers: list[DecoderLayer[Attention]] = [layer]
        self.hidden, self._kernels = hidden, target.kernels
        self.aux_layers: tuple[int, ...] = (spec.layers,)
        vocabulary = _Fp8Vocabulary if _Fp8Vocabulary.suits(target) else TargetVocabulary
        self.vocabulary = vocabulary(target)
        self._fc = build.linear(LinearSpec({"mtp.fc": hidden}, 2 * hidden), quantize=False)
        self._embedding_norm, self._hidden_norm, self._norm = (
            family.final_norm(config).build(weights, PREFIX + name, hidden)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        weights.load(family.unstack(config, tensors))
        build.calibrate()

    def combine(self, aux_states: Tensor) -> Tensor:
        return aux_states[:, 0]

    def forward(
        self, batch: Batch, draft_states: Tensor, cache: Sequence[PagedKV]
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the LM head, which are also the next level's draft states."""
        (layer,), (stream, x) = self.layers, self._inputs(batch, draft_states)
        layer.finish(stream, layer.mixer(x, batch, cache[0]), batch)
        states = stream.normalized(self._norm)
        return states, states

    def write_kv(self, batch: Batch, draft_states: Tensor, cache: Sequence[PagedKV]) -> None:
        self.layers[0].mixer.write_kv(self._inputs(batch, draft_states)[1], batch, cache[0])

    def _inputs(self, batch: Batch, draft_states: Tensor) -> tuple[ResidualStream, Activations]:
        normalize = self._kernels.add_rms_norm
        embedded = normalize(self.vocabulary.embedding[batch.tokens], self._embedding_norm)
        joined = torch.cat([embedded, normalize(draft_states, self._hidden_norm)], 1)
        stream = ResidualStream(self._fc(joined), self._kernels)
        return stream, self.layers[0].mixer_input(stream)
