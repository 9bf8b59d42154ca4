"""DFlash and DSpark: layers that fill in a block of masked tokens at once.

The context's keys and values come from the target's states. A block is the newest token, the
anchor, and then mask tokens; every slot sees the context and, as a rule, the whole block.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import layer_spec, read_taps, require_same
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.drafters.heads.vocabulary import StoredVocabulary, read_vocabulary, weights_of
from batchspec.layers.batch import Batch
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec.models.stack import Stack
from batchspec.models.weights import Layer, Linear

# By architecture or speculators type: whether the anchor's slot predicts a draft.
_ANCHOR_PREDICTS = {
    "DFlashDraftModel": False,
    "DSparkDraftModel": True,
    "Qwen3DSparkModel": True,
    "dflash": False,
    "dspark": True,
}
# Settings of later variants, which no tensor gives away, with the values that change nothing.
_UNSUPPORTED = {
    "use_swa": False,
    "shift_label": False,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
}


@dataclass(frozen=True)
class Block:
    size: int
    mask_token: int
    # The first slot that predicts. 1: a slot predicts its own token. 0: it predicts the next.
    first_draft: int
    causal: bool  # a slot sees only the slots before it, rather than the whole block

    @property
    def most_drafts(self) -> int:
        return self.size - self.first_draft


@dataclass(frozen=True)
class Markov:
    """A low-rank bias on a slot's logits, from the token before it."""

    source: Tensor  # [target vocab, rank]
    bias: Tensor  # [draft vocab, rank]


@dataclass(frozen=True)
class DFlashWeights:
    spec: ModelSpec
    taps: tuple[int, ...]
    block: Block
    vocabulary: StoredVocabulary
    fc: Linear
    hidden_norm: Tensor
    layers: tuple[Layer, ...]
    norm: Tensor
    markov: Markov | None
    confidence: Linear | None  # over a slot's state, and its Markov source if it is that wide


def read_dflash(files: HeadFiles, target: ModelSpec, blanks: Blanks) -> DFlashWeights:
    config = files.config.with_block("dflash_config")
    block = _block(config, target)
    spec = layer_spec(config, target, qk_norm=True)
    if any(spec.windows):
        raise BatchspecError(f"{files.name}: sliding_attention layers are not supported")
    for key, wanted in [
        ("num_target_layers", target.layers),
        ("target_hidden_size", target.hidden),
    ]:
        require_same(config, key, config.size(key, wanted), wanted, target)
    if "target_hidden_size" not in config:
        require_same(config, "hidden_size", spec.hidden, target.hidden, target)
    taps = read_taps(files.config, target, _spread_taps(spec.layers, target.layers))
    vocabulary = read_vocabulary(files, blanks, spec, target, needs_head=False)

    markov, confidence = None, None
    if (rank := config.get("markov_rank", int, 0)) > 0:
        if (kind := config.get("markov_head_type", str, "vanilla")) != "vanilla":
            raise BatchspecError(f"{files.name}: markov_head_type={kind} is not supported")
        source = blanks.weight("markov_head.markov_w1", target.vocab, rank)
        markov = Markov(source, blanks.weight("markov_head.markov_w2", vocabulary.size, rank))
    if config.get("enable_confidence_head", bool, False):
        inputs = spec.hidden + max(rank, 0) * config.get("confidence_head_with_markov", bool, True)
        confidence = blanks.linear({"confidence_head.proj": 1}, inputs, bias=True)
    weights = DFlashWeights(
        spec=spec,
        taps=taps,
        block=block,
        vocabulary=vocabulary,
        fc=blanks.linear({"fc": spec.hidden}, len(taps) * target.hidden),
        hidden_norm=blanks.weight("hidden_norm", spec.hidden),
        layers=tuple(blanks.layer(f"layers.{index}", spec) for index in range(spec.layers)),
        norm=blanks.weight("norm", spec.hidden),
        markov=markov,
        confidence=confidence,
    )
    blanks.fill(weights_of(files))
    return weights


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
        causal=config.get("causal", bool, config.get("is_causal", bool, False)),
    )
    if block.most_drafts < 1:
        raise BatchspecError(f"{config.name}: block_size={block.size} leaves no room for a draft")
    if not 0 <= block.mask_token < target.vocab:
        raise BatchspecError(
            f"{config.name}: mask_token_id={block.mask_token} is no token of {target.name}"
        )
    return block


def _spread_taps(layers: int, target_layers: int) -> tuple[int, ...]:
    if layers == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) + 1 for i in range(layers))


class DFlashHead:
    def __init__(self, weights: DFlashWeights, target: Decoder) -> None:
        self.spec, self.taps, self.block = weights.spec, weights.taps, weights.block
        self.markov, self._confidence = weights.markov, weights.confidence
        self.vocabulary = weights.vocabulary.joined_to(target)
        self._fc, self._hidden_norm, self._norm = weights.fc, weights.hidden_norm, weights.norm
        self._stack = Stack(weights.spec, weights.layers, target.kernels)

    def remember(self, batch: Batch, taps: Tensor, cache: Tensor) -> None:
        """Write the context's KV from the target's states, [tokens, taps, target's hidden]."""
        stack = self._stack
        context = stack.norm(stack.multiply(taps.flatten(1), self._fc), None, self._hidden_norm)
        for index in range(self.spec.layers):
            stack.remember(index, context, batch, cache)

    def forward(self, batch: Batch, ends: Tensor, cache: Tensor) -> Tensor:
        """The states of blocks. `ends` [tokens] is the position after each token's block."""
        kv_lens = None if self.block.causal else ends
        stack, tiles = self._stack, self._stack.plan(batch)
        residual, delta = self.vocabulary.embedding[batch.tokens], None
        for index, layer in enumerate(stack.layers):
            x = stack.norm(residual, delta, layer.attention_norm)
            delta = stack.attend(index, x, batch, cache, tiles, kv_lens)
            delta = stack.mlp(index, residual, delta)
        return stack.norm(residual, delta, self._norm)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """[slots] the head's own estimate that a draft is accepted, given the token before it."""
        if self._confidence is None:
            return None
        if self.markov and self._confidence.weight.shape[1] > states.shape[1]:
            states = torch.cat([states, self.markov.source[previous]], 1)
        weight, bias = self._confidence.weight, self._confidence.bias
        assert bias is not None
        return ((states.float() * weight).sum(1) + bias).sigmoid()
