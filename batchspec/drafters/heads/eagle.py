"""EAGLE-1/2 and EAGLE-3: their layouts and their forward pass.

Row i joins a feature of position i, which is the target's or the head's own last output, to the
embedding of token i + 1, and predicts token i + 2.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import layer_config, layer_spec, read_taps, require_same
from batchspec.drafters.heads.files import HeadFiles
from batchspec.drafters.heads.vocabulary import StoredVocabulary, read_vocabulary, weights_of
from batchspec.layers.batch import Batch
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec.models.stack import Stack
from batchspec.models.weights import Layer, Linear

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Eagle3Parts:
    tap_norms: tuple[Tensor, ...]  # one for each tap, or none
    joint_norm: Tensor | None  # over all taps together
    hidden_norm: Tensor
    norm: Tensor
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True)
class EagleWeights:
    spec: ModelSpec
    taps: tuple[int, ...]
    vocabulary: StoredVocabulary
    fc: Linear
    layers: tuple[Layer, ...]
    eagle3: Eagle3Parts | None  # None in EAGLE-1/2


def default_taps(target: ModelSpec) -> tuple[int, ...]:
    return (2, target.layers // 2, target.layers - 3)


def read_eagle(files: HeadFiles, target: ModelSpec, blanks: Blanks) -> EagleWeights:
    config = files.config
    algorithm = config.get("speculators_model_type", str, "")
    if algorithm not in ("", "eagle", "eagle3"):
        raise BatchspecError(f"{files.name}: speculators_model_type={algorithm} is not supported")
    layer = layer_config(config)
    # Flat configs of Llama-style heads for Qwen3 targets may still say qwen3.
    llama_style = not algorithm and "Llama" in config.architectures
    spec = layer_spec(config, target, layer.values.get("model_type") == "qwen3" and not llama_style)
    only_in_eagle3 = (".hidden_norm.weight", "d2t", "t2d")
    eagle3 = "eagle3" in (algorithm + config.architectures).lower() or "draft_vocab_size" in config
    if eagle3 or any(name.endswith(only_in_eagle3) for name in files.tensors):
        weights = _eagle3(files, spec, target, blanks)
    else:
        weights = _first(files, spec, target, blanks, speculators=bool(algorithm))
    blanks.fill(weights_of(files))
    return weights


def _first(
    files: HeadFiles, spec: ModelSpec, target: ModelSpec, blanks: Blanks, speculators: bool
) -> EagleWeights:
    config = files.config
    require_same(config, "hidden_size", spec.hidden, target.hidden, target)
    if config.get("layernorms", bool, False):
        raise BatchspecError(f"{files.name}: layernorms=true is not supported")
    if speculators:
        fc, bias = "fusion_fc", config.get("fusion_bias", bool, False)
    else:
        fc, bias = "fc", config.get("bias", bool, True)
    prefixes = ["transformer"] if speculators else [f"layers.{i}" for i in range(spec.layers)]
    if len(prefixes) != spec.layers:
        raise BatchspecError(f"{files.name}: num_hidden_layers={spec.layers} is not supported")
    return EagleWeights(
        spec=spec,
        taps=(target.layers,),
        vocabulary=read_vocabulary(files, blanks, spec, target, needs_head=False),
        fc=blanks.linear({fc: spec.hidden}, 2 * spec.hidden, bias),
        layers=tuple(blanks.layer(name, spec, normed=i > 0) for i, name in enumerate(prefixes)),
        eagle3=None,
    )


def _eagle3(files: HeadFiles, spec: ModelSpec, target: ModelSpec, blanks: Blanks) -> EagleWeights:
    config = files.config
    key = "target_hidden_size" if "target_hidden_size" in config else "hidden_size"
    require_same(config, key, config.size(key, spec.hidden), target.hidden, target)
    if "speculators_model_type" in config and "norm_before_residual" not in config:
        log.warning("%s does not set norm_before_residual; it is taken as false", files.name)
    taps = read_taps(config, target, default_taps(target))
    joined = len(taps) * target.hidden
    first = (
        "midlayer" if any(name.startswith("midlayer.") for name in files.tensors) else "layers.0"
    )
    layers = [blanks.layer(first, spec, inputs=2 * spec.hidden)]
    layers += [blanks.layer(f"layers.{index}", spec) for index in range(1, spec.layers)]
    normed_taps = len(taps) * config.get("fc_norm", bool, False)
    normed_jointly = config.get("norm_before_fc", bool, False)
    return EagleWeights(
        spec=spec,
        taps=taps,
        vocabulary=read_vocabulary(files, blanks, spec, target, needs_head=True),
        fc=blanks.linear({"fc": spec.hidden}, joined),
        layers=tuple(layers),
        eagle3=Eagle3Parts(
            tap_norms=tuple(
                blanks.weight(f"fc_norm.{i}", target.hidden) for i in range(normed_taps)
            ),
            joint_norm=blanks.weight("input_norm", joined) if normed_jointly else None,
            hidden_norm=blanks.weight(f"{first}.hidden_norm", spec.hidden),
            norm=blanks.weight("norm", spec.hidden),
            norm_before_residual=config.get("norm_before_residual", bool, False),
            norm_output=config.get("norm_output", bool, False),
        ),
    )


class EagleHead:
    def __init__(self, weights: EagleWeights, target: Decoder) -> None:
        self.spec, self.taps = weights.spec, weights.taps
        self.vocabulary = weights.vocabulary.joined_to(target)
        self._fc, self._eagle3 = weights.fc, weights.eagle3
        self._stack = Stack(weights.spec, weights.layers, target.kernels)

    def features(self, taps: Tensor) -> Tensor:
        """[tokens, taps, target's hidden] -> [tokens, hidden]"""
        if self._eagle3 is None:
            return taps[:, 0]
        stack = self._stack
        joined = stack.norm(taps.flatten(1), None, self._eagle3.joint_norm)
        if norms := self._eagle3.tap_norms:
            parts = zip(joined.chunk(len(norms), 1), norms, strict=True)
            joined = torch.cat([stack.norm(x.contiguous(), None, norm) for x, norm in parts], 1)
        return stack.multiply(joined, self._fc)

    def forward(self, batch: Batch, features: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The states for the output layer, and the features for the next level."""
        stack, last = self._stack, self.spec.layers - 1
        residual, x = self._up_to_last_attention(batch, features, cache)
        delta = stack.mlp(last, residual, stack.attend(last, x, batch, cache, stack.plan(batch)))
        states = stack.norm(residual, delta, self._eagle3.norm if self._eagle3 else None)
        return states, states if self._eagle3 and self._eagle3.norm_output else residual

    def remember(self, batch: Batch, features: Tensor, cache: Tensor) -> None:
        """Write the rows' KV, which in a one-layer head takes no attention and no MLP."""
        _, x = self._up_to_last_attention(batch, features, cache)
        self._stack.remember(self.spec.layers - 1, x, batch, cache)

    def _up_to_last_attention(
        self, batch: Batch, features: Tensor, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        stack, embedded = self._stack, self.vocabulary.embedding[batch.tokens]
        if self._eagle3 is None:
            residual = x = stack.multiply(torch.cat([embedded, features], 1), self._fc)
        else:
            normed = stack.norm(features, None, self._eagle3.hidden_norm)
            x = torch.cat([stack.norm(embedded, None, stack.layers[0].attention_norm), normed], 1)
            residual = normed if self._eagle3.norm_before_residual else features.clone()
        for index, following in enumerate(stack.layers[1:]):
            delta = stack.attend(index, x, batch, cache, stack.plan(batch))
            x = stack.norm(residual, stack.mlp(index, residual, delta), following.attention_norm)
        return residual, x
