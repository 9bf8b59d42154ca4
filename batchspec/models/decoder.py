"""A model of the fused path: a family's layers between an embedding and an LM head."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from batchspec.cache.spec import StateSpec, StateView
from batchspec.layers.attention import Attention, AttentionSpec
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.layers.split import WHOLE, Split
from batchspec.layers.weights import WeightLoader
from batchspec.models.family import Family, Tensors
from batchspec.models.protocol import AuxHiddenStates
from batchspec.models.registry import family_of
from batchspec.models.spec import ModelSpec
from batchspec.models.text_half import text_tensors
from batchspec_kernels import REFERENCE, Kernels
from batchspec_kernels.gemm.fp8 import FP8

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RANK_0_ONLY = ("model.embed_tokens.", "lm_head.")


class Decoder:
    syncs = False

    def __init__(self, spec: ModelSpec, family: Family, build: LayerBuilder) -> None:
        """Declares the weights. `load_decoder` fills them."""
        config, weights = spec.config.get_text_config(), build.weights
        self.spec, self.kernels = spec, build.kernels
        self.dtype, self.device = weights.dtype, weights.device
        self.layers = [
            family.layer(build, f"model.layers.{index}", config, index)
            for index in range(spec.layers)
        ]
        self.norm = family.final_norm(config).build(weights, "model.norm", spec.hidden)
        self.tied = any(getattr(c, "tie_word_embeddings", False) for c in (spec.config, config))
        self.split, self.weight_bytes = build.split, weights.nbytes
        if self.split.rank == 0:  # It alone embeds and samples, and its drafters read both tables.
            self.embedding = weights.tensor(_EMBEDDING, spec.vocab, spec.hidden)
            self.lm_head = build.linear(LinearSpec({"lm_head": spec.vocab}, spec.hidden), False)
            self.weight_bytes = weights.nbytes - self.embedding.nbytes * self.tied
        # transformers rounds the scale to the model's dtype.
        scale = torch.tensor(family.embedding_scale(config), dtype=self.dtype, device="cpu")
        self._embedding_scale = float(scale)
        self.logit_softcap = family.logit_softcap(config)
        self.states: Sequence[StateSpec] = [layer.mixer.state for layer in self.layers]
        self.carried_widths: tuple[int, ...] = (spec.hidden, self.layers[-1].mixer.out_proj.inputs)
        self.activation_width = max(layer.activation_width for layer in self.layers)

    @property
    def attention(self) -> list[AttentionSpec]:
        return [layer.mixer.spec for layer in self.layers if isinstance(layer.mixer, Attention)]

    def embed(self, tokens: Tensor) -> Tensor:
        states = self.embedding[tokens]
        return states if self._embedding_scale == 1 else states.mul_(self._embedding_scale)

    def begin(
        self, batch: Batch, cache: Sequence[StateView], aux: AuxHiddenStates | None = None
    ) -> tuple[Tensor, ...]:
        """Stops after the last layer's mixer, and returns the residual stream and its output."""
        if self.split.rank == 0:
            states = self.embed(batch.tokens)
        else:
            states = batch.tokens.new_empty(len(batch.tokens), self.spec.hidden, dtype=self.dtype)
        stream = ResidualStream(self.split.broadcast(states), self.kernels)
        for index, layer in enumerate(self.layers):
            x = layer.mixer_input(stream)
            if aux:
                aux.offer(index, stream.states)
            mixed = layer.mixer(x, batch, cache[index])
            if index + 1 < len(self.layers):
                layer.finish(stream, mixed, batch)
        return stream.states, mixed

    def finish(self, *carried: Tensor) -> Tensor:
        residual, mixed = carried
        stream = ResidualStream(residual, self.kernels)
        self.layers[-1].finish(stream, mixed)
        return stream.normalized(self.norm)

    def logits(self, states: Tensor) -> Tensor:
        logits = self.lm_head(states)
        if self.logit_softcap:
            self.kernels.softcap_logits(logits, self.logit_softcap)
        return logits


def outline(spec: ModelSpec, dtype: torch.dtype = torch.float32, ranks: int = 1) -> Decoder:
    """Returns rank 0's layers on the meta device, which tells their shapes at no cost."""
    build = _builder(spec, dtype, torch.device("meta"), REFERENCE, False, Split(0, ranks))
    return Decoder(spec, family_of(spec.config), build)


def load_decoder(
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
    invariant: bool,
    split: Split = WHOLE,
) -> Decoder:
    family = family_of(spec.config)
    build = _builder(spec, dtype, device, kernels, invariant, split)
    model, weights = Decoder(spec, family, build), build.weights
    tensors = text_tensors(spec.config, tensors)
    tensors = ((new, t) for name, t in tensors if (new := family.rename(name)) is not None)
    tensors = family.unstack(spec.config.get_text_config(), tensors)
    if split.rank:
        weights.load((name, t) for name, t in tensors if not name.startswith(_RANK_0_ONLY))
    else:
        _load_with_tables(model, weights, tensors)
    build.calibrate()
    return model


def _load_with_tables(model: Decoder, weights: WeightLoader, tensors: Tensors) -> None:
    # A tied checkpoint may store either name or both. Two different tensors are both honoured.
    weights.load(tensors, optional=(_EMBEDDING, _LM_HEAD) if model.tied else ())
    if _EMBEDDING in weights.missing:
        weights.require({_LM_HEAD})
        model.embedding = model.lm_head.weight
    elif _LM_HEAD in weights.missing or (
        model.tied and torch.equal(model.lm_head.weight, model.embedding)
    ):
        model.lm_head.weight = model.embedding


def _builder(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
    invariant: bool,
    split: Split,
) -> LayerBuilder:
    return LayerBuilder(
        weights=WeightLoader(spec.name, dtype, device),
        kernels=kernels,
        context=spec.context,
        linear_format=spec.linear_format,
        kv_dtype=FP8 if spec.fp8_cache else None,
        invariant=invariant,
        split=split,
        whole_attention={f"model.layers.{index}.self_attn" for index in spec.whole_kv_layers},
    )
