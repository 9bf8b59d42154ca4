"""EAGLE-1/2 and EAGLE-3: their layouts and their forward pass.

The head's token i joins a hidden state of position i to the embedding of token i + 1, and predicts
token i + 2. That hidden state is the target's, or while drafting the head's own last output.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import (
    HeadLayers,
    layer_config,
    read_aux_layers,
    require_same,
)
from batchspec.drafters.heads.files import HeadFiles
from batchspec.drafters.heads.vocabulary import Vocabulary
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Activations, Linear, LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.gemm.norm import RMSNorm

log = logging.getLogger(__name__)

_ONLY_IN_EAGLE3 = (".hidden_norm.weight", "d2t", "t2d")


@dataclass(frozen=True)
class _Eagle3Norms:
    aux: tuple[RMSNorm, ...]  # one for each of the target's hidden states, or none
    joint: RMSNorm | None  # over all of those together
    hidden: RMSNorm
    final: RMSNorm
    before_residual: bool
    on_output: bool


def default_aux_layers(target: ModelSpec) -> tuple[int, ...]:
    return (2, target.layers // 2, target.layers - 3)


class EagleHead:
    def __init__(self, files: HeadFiles, target: Decoder, build: LayerBuilder) -> None:
        config = files.config
        algorithm = config.get("speculators_model_type", str, "")
        if algorithm not in ("", "eagle", "eagle3"):
            raise BatchspecError(
                f"{files.name}: speculators_model_type={algorithm} is not supported"
            )
        # Flat configs of Llama-style heads for Qwen3 targets may still say qwen3.
        llama_style = not algorithm and "Llama" in config.architectures
        qk_norm = layer_config(config).values.get("model_type") == "qwen3" and not llama_style
        shape = HeadLayers.read(config, target.spec, qk_norm)
        self.hidden, self._kernels = shape.hidden, build.kernels
        self._eagle3: _Eagle3Norms | None = None
        self._fc: Linear | None = None
        named = "eagle3" in (algorithm + config.architectures).lower()
        if named or "draft_vocab_size" in config or files.has_suffix(_ONLY_IN_EAGLE3):
            self._build_eagle3(files, target.spec, shape, build)
        else:
            self._build_eagle1(files, target.spec, shape, build, speculators=bool(algorithm))
        # NVIDIA's EAGLE-3 heads, which have this block, may leave the LM head to the target.
        needs_lm_head = self._eagle3 is not None and "eagle_config" not in config
        self.vocabulary = Vocabulary(files, build.weights, shape.hidden, target, needs_lm_head)

    def _build_eagle1(
        self,
        files: HeadFiles,
        target: ModelSpec,
        shape: HeadLayers,
        build: LayerBuilder,
        speculators: bool,
    ) -> None:
        config, count = files.config, len(shape.attention)
        require_same(config, "hidden_size", shape.hidden, target.hidden, target)
        if config.get("layernorms", bool, False):
            raise BatchspecError(f"{files.name}: layernorms=true is not supported")
        if speculators:
            fc, bias = "fusion_fc", config.get("fusion_bias", bool, False)
        else:
            fc, bias = "fc", config.get("bias", bool, True)
        modules = ["transformer"] if speculators else [f"layers.{i}" for i in range(count)]
        if len(modules) != count:
            raise BatchspecError(f"{files.name}: num_hidden_layers={count} is not supported")
        self.aux_layers: tuple[int, ...] = (target.layers,)
        self._fc = build.linear(LinearSpec({fc: shape.hidden}, 2 * shape.hidden, bias))
        self.layers = [shape.layer(build, m, i, mixer_norm=i > 0) for i, m in enumerate(modules)]

    def _build_eagle3(
        self, files: HeadFiles, target: ModelSpec, shape: HeadLayers, build: LayerBuilder
    ) -> None:
        config, flags = files.config, files.config.with_block("eagle_config")
        key = "target_hidden_size" if "target_hidden_size" in config else "hidden_size"
        require_same(config, key, config.size(key, shape.hidden), target.hidden, target)
        if "speculators_model_type" in config and "norm_before_residual" not in config:
            log.warning("%s does not set norm_before_residual; it is taken as false", files.name)
        if flags.get("use_aux_hidden_state", bool, True):
            self.aux_layers = read_aux_layers(config, target, default_aux_layers(target))
            joined = len(self.aux_layers) * target.hidden
            self._fc = build.linear(LinearSpec({"fc": shape.hidden}, joined))
        else:  # The target's final state is the draft state.
            require_same(config, "hidden_size", shape.hidden, target.hidden, target)
            self.aux_layers, joined = (target.layers,), target.hidden
        first = "midlayer" if any(n.startswith("midlayer.") for n in files.tensors) else "layers.0"
        self.layers = [shape.layer(build, first, 0, inputs=2 * shape.hidden)]
        self.layers += [
            shape.layer(build, f"layers.{index}", index) for index in range(1, len(shape.attention))
        ]

        def norm(module: str, size: int) -> RMSNorm:
            return shape.norm.build(build.weights, module, size)

        normed = len(self.aux_layers) * config.get("fc_norm", bool, False)
        self._eagle3 = _Eagle3Norms(
            aux=tuple(norm(f"fc_norm.{index}", target.hidden) for index in range(normed)),
            joint=norm("input_norm", joined) if flags.get("norm_before_fc", bool, False) else None,
            hidden=norm(f"{first}.hidden_norm", shape.hidden),
            final=norm("norm", shape.hidden),
            before_residual=config.get("norm_before_residual", bool, False),
            on_output=config.get("norm_output", bool, False),
        )

    def combine(self, aux_states: Tensor) -> Tensor:
        """Returns draft states [tokens, hidden] from the target's, [tokens, aux layers, hidden]."""
        if (norms := self._eagle3) is None or self._fc is None:
            return aux_states[:, 0]
        normalize, joined = self._kernels.add_rms_norm, aux_states.flatten(1)
        if norms.joint:
            joined = normalize(joined, norms.joint)
        if norms.aux:
            parts = zip(joined.chunk(len(norms.aux), 1), norms.aux, strict=True)
            joined = torch.cat([normalize(x.contiguous(), norm) for x, norm in parts], 1)
        return self._fc(joined)

    def forward(
        self, batch: Batch, draft_states: Tensor, cache: Sequence[PagedKV]
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the LM head, and the draft states for the next level."""
        stream, x = self._up_to_last_attention(batch, draft_states, cache)
        self.layers[-1].finish(stream, self.layers[-1].mixer(x, batch, cache[-1]))
        if (norms := self._eagle3) is None:
            return stream.summed(), stream.states
        states = stream.normalized(norms.final)
        return states, states if norms.on_output else stream.states

    def write_kv(self, batch: Batch, draft_states: Tensor, cache: Sequence[PagedKV]) -> None:
        """In a one-layer head, this takes no attention and no MLP."""
        _, x = self._up_to_last_attention(batch, draft_states, cache)
        self.layers[-1].mixer.write_kv(x, batch, cache[-1])

    def _up_to_last_attention(
        self, batch: Batch, draft_states: Tensor, cache: Sequence[PagedKV]
    ) -> tuple[ResidualStream, Activations]:
        embedded, normalize = self.vocabulary.embedding[batch.tokens], self._kernels.add_rms_norm
        x: Activations
        if (norms := self._eagle3) is None:
            assert self._fc is not None
            residual = x = self._fc(torch.cat([embedded, draft_states], 1))
        else:
            embedding_norm = self.layers[0].mixer_norm
            assert embedding_norm is not None
            normed = normalize(draft_states, norms.hidden)
            x = torch.cat([normalize(embedded, embedding_norm), normed], 1)
            residual = normed if norms.before_residual else draft_states.clone()
        stream = ResidualStream(residual, self._kernels)
        for layer, following, kv in zip(self.layers, self.layers[1:], cache, strict=False):
            layer.finish(stream, layer.mixer(x, batch, kv))
            x = following.mixer_input(stream)
        return stream, x
