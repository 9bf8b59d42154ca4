"""DFlash and DSpark: layers that fill in a block of masked tokens at once.

The context's keys and values come from the target's states. A block is the newest token, the
anchor, and then mask tokens; every slot sees the context and, as a rule, the whole block.
A sliding layer sees only the end of the context and, as a rule, only the slots up to its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import HeadLayers, read_aux_layers, require_same
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.drafters.heads.vocabulary import Vocabulary
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Linear, LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec_kernels.attention.paging import PagedKV

# This tells, by architecture or speculators type, whether the anchor's slot predicts a draft.
_ANCHOR_PREDICTS = {
    "DFlashDraftModel": False,
    "DSparkDraftModel": True,
    "Qwen3DSparkModel": True,
    "dflash": False,
    "dspark": False,  # Files that lack sample_from_anchor are older than that setting.
}
# Later variants have these settings, which no tensor gives away. These values change nothing.
_UNSUPPORTED = {
    "use_swa": False,
    "swa_window_size": None,
    "shift_label": False,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
}


@dataclass(frozen=True)
class Block:
    size: int
    mask_token: int
    # This is the first slot that predicts: 1 if a slot predicts its own token, 0 if the next.
    first_draft: int
    # Every slot's window ends at the anchor, as the speculators library trains.
    shared_window: bool

    @property
    def most_drafts(self) -> int:
        return self.size - self.first_draft


@dataclass(frozen=True)
class Markov:
    """A low-rank bias on a slot's logits, from the token before it."""

    source: Tensor  # [target vocab, rank]
    bias: Tensor  # [draft vocab, rank]


def _block(config: Config, target: ModelSpec) -> Block:
    layout = config.get("speculators_model_type", str, config.architectures)
    if layout not in _ANCHOR_PREDICTS:
        raise BatchspecError(f"{config.name}: the architecture {layout or '?'} is not supported")
    from_anchor = config.get("sample_from_anchor", bool, _ANCHOR_PREDICTS[layout])
    for key, neutral in _UNSUPPORTED.items():
        if key in config and config.values[key] != neutral:
            raise BatchspecError(f"{config.name}: {key}={config.values[key]} is not supported")
    block = Block(
        size=config.size("block_size"),
        mask_token=config.get("mask_token_id", int),
        first_draft=int(not from_anchor),
        shared_window="speculators_model_type" in config,
    )
    if block.most_drafts < 1:
        raise BatchspecError(f"{config.name}: block_size={block.size} leaves no room for a draft")
    if not 0 <= block.mask_token < target.vocab:
        raise BatchspecError(
            f"{config.name}: mask_token_id={block.mask_token} is no token of {target.name}"
        )
    return block


def _is_causal(config: Config, sliding: bool) -> bool:
    """Tells whether a layer's slots see only the slots up to their own."""
    usual = sliding and not config.get("sliding_window_non_causal", bool, False)
    return config.get("causal", bool, config.get("is_causal", bool, usual))


def _spread_aux_layers(layers: int, target_layers: int) -> tuple[int, ...]:
    if layers == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) + 1 for i in range(layers))


class DFlashHead:
    def __init__(self, files: HeadFiles, target: Decoder, build: LayerBuilder) -> None:
        config, spec, weights = files.config.with_block("dflash_config"), target.spec, build.weights
        self.block, self._kernels = _block(config, spec), build.kernels
        shape = HeadLayers.read(config, spec, qk_norm=True)
        hidden, count = shape.hidden, len(shape.attention)
        self._causal = [_is_causal(config, bool(layer.window)) for layer in shape.attention]
        if self.block.shared_window:  # That library's window does not count the anchor.
            longer = (replace(a, window=a.window and a.window + 1) for a in shape.attention)
            shape = replace(shape, attention=tuple(longer))
        for key, wanted in [
            ("num_target_layers", spec.layers),
            ("target_hidden_size", spec.hidden),
        ]:
            require_same(config, key, config.size(key, wanted), wanted, spec)
        if "target_hidden_size" not in config:
            require_same(config, "hidden_size", hidden, spec.hidden, spec)
        spread = _spread_aux_layers(count, spec.layers)
        self.aux_layers = read_aux_layers(files.config, spec, spread)
        self.vocabulary = Vocabulary(files, weights, hidden, target, needs_lm_head=False)
        self._fc = build.linear(LinearSpec({"fc": hidden}, len(self.aux_layers) * spec.hidden))
        self._hidden_norm = shape.norm.build(weights, "hidden_norm", hidden)
        self.layers = [shape.layer(build, f"layers.{index}", index) for index in range(count)]
        self._norm = shape.norm.build(weights, "norm", hidden)

        self.markov: Markov | None = None
        if (rank := max(config.get("markov_rank", int, 0), 0)) > 0:
            if (kind := config.get("markov_head_type", str, "vanilla")) != "vanilla":
                raise BatchspecError(f"{files.name}: markov_head_type={kind} is not supported")
            self.markov = Markov(
                weights.tensor("markov_head.markov_w1.weight", spec.vocab, rank),
                weights.tensor("markov_head.markov_w2.weight", self.vocabulary.size, rank),
            )
        # It reads a slot's state, and also the slot's Markov source if it is that wide.
        self._confidence: Linear | None = None
        if config.get("enable_confidence_head", bool, False):
            inputs = hidden + rank * config.get("confidence_head_with_markov", bool, True)
            self._confidence = build.linear(LinearSpec({"confidence_head.proj": 1}, inputs, True))

    def write_kv(self, batch: Batch, aux_states: Tensor, cache: Sequence[PagedKV]) -> None:
        """Writes the context's KV from the target's states, [tokens, aux layers, hidden]."""
        context = self._kernels.add_rms_norm(self._fc(aux_states.flatten(1)), self._hidden_norm)
        for layer, kv in zip(self.layers, cache, strict=True):
            layer.mixer.write_kv(context, batch, kv)

    def forward(self, batch: Batch, ends: Tensor, cache: Sequence[PagedKV]) -> Tensor:
        """Returns the blocks' states. `ends` [tokens] is the position after each token's block."""
        stream = ResidualStream(self.vocabulary.embedding[batch.tokens], self._kernels)
        for layer, kv, causal in zip(self.layers, cache, self._causal, strict=True):
            kv_lens = batch.positions + 1 if causal else ends
            layer.finish(stream, layer.mixer(layer.mixer_input(stream), batch, kv, kv_lens))
        return stream.normalized(self._norm)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """Returns the head's own acceptance probability for each slot, given the token before."""
        if self._confidence is None:
            return None
        if self.markov and self._confidence.weight.shape[1] > states.shape[1]:
            states = torch.cat([states, self.markov.source[previous]], 1)
        weight, bias = self._confidence.weight, self._confidence.bias
        assert bias is not None
        return ((states.float() * weight).sum(1) + bias).sigmoid()
