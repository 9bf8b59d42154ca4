"""Gemma 4's assistant: a few narrow layers of that family, with queries but no keys or values.

Each layer reads the KV of the target's last layer of its kind, sliding or full. A draft sees no
other draft and has the root's position, so the drafts before it reach it only through its state.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from batchspec.cache.spec import StateView
from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import require_same
from batchspec.drafters.heads.files import HeadFiles
from batchspec.layers.attention import Attention, AttentionSpec, attend
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Activations, LinearSpec
from batchspec.layers.norm import NormSpec, ResidualStream
from batchspec.layers.rotary import is_proportional
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.decoder import Decoder
from batchspec.models.families import gemma4
from batchspec.models.registry import family_of
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.gemm.norm import RMSNorm


class _SharedKvAttention:
    """A token mixer whose state is that of one of the target's layers."""

    def __init__(
        self, build: LayerBuilder, module: str, spec: AttentionSpec, hidden: int, theirs: Attention
    ) -> None:
        spec.check(build.weights.model)
        assert spec.qk_norm
        wide = spec.heads * spec.head_dim
        self.state, self._spec, self._kernels = theirs.state, spec, build.kernels
        self.in_proj = build.linear(LinearSpec({f"{module}.q_proj": wide}, hidden, spec.qkv_bias))
        self.out_proj = build.linear(LinearSpec({f"{module}.o_proj": hidden}, wide, spec.out_bias))
        self._q_norm = spec.qk_norm.build(build.weights, f"{module}.q_norm", spec.head_dim)
        same = spec.rope == theirs.spec.rope  # A table of angles takes hundreds of MB.
        self._cos_sin = theirs.cos_sin if same else build.cos_sin(spec.rope, spec.head_dim)

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Activations:
        return self.in_proj.normalize(stream, norm)

    def __call__(self, x: Activations, batch: Batch, cache: PagedKV) -> Tensor:
        """A token sees the keys before its position."""
        spec, norm, positions = self._spec, self._q_norm, batch.positions
        q = self.in_proj(x).unflatten(1, (spec.heads, spec.head_dim))
        self._kernels.rope_and_store(
            q,
            positions,
            batch.req_indices,
            batch.kv_indices,
            self._cos_sin,
            cache=None,
            q_norm=norm.weight,
            eps=norm.eps,
            proportional=is_proportional(spec.rope),
        )
        mixed = attend(self._kernels, q, batch, cache, self.state.window, positions, spec.scale)
        return mixed.flatten(1)


class AssistantHead:
    def __init__(self, files: HeadFiles, target: Decoder, build: LayerBuilder) -> None:
        spec, weights = target.spec, build.weights
        if family_of(spec.config) is not gemma4.FAMILY:
            raise BatchspecError(f"{files.name} drafts for Gemma 4, which {spec.name} is not")
        if files.config.get("use_ordered_embeddings", bool, False):  # Only E2B's and E4B's do.
            raise UnsupportedSetting("use_ordered_embeddings=True")
        config, kinds = _text_config(files), spec.config.get_text_config().layer_types
        hidden, backbone = config.hidden_size, files.config.size("backbone_hidden_size")
        require_same(files.config, "backbone_hidden_size", backbone, spec.hidden, spec)
        require_same(files.config, "vocab_size", config.vocab_size, spec.vocab, spec)
        last_of_kind = {kind: index for index, kind in enumerate(kinds)}
        if lacking := set(config.layer_types) - set(kinds):
            raise BatchspecError(f"{files.name} reads a {min(lacking)} layer; {spec.name} has none")
        self.reads = [last_of_kind[kind] for kind in config.layer_types]
        self.layers = []
        for index, read in enumerate(self.reads):
            ours, theirs = gemma4.attention_spec(build, config, index), target.layers[read].mixer
            assert isinstance(theirs, Attention)
            for key, value, wanted in [
                ("head_dim", ours.head_dim, theirs.spec.head_dim),
                ("num_key_value_heads", ours.kv_heads, theirs.spec.kv_heads),
                ("sliding_window", ours.window, theirs.spec.window),
            ]:
                require_same(files.config, key, value, wanted, spec)
            module = f"model.layers.{index}"
            mixer = _SharedKvAttention(build, f"{module}.self_attn", ours, hidden, theirs)
            self.layers.append(gemma4.layer_around(build, module, config, mixer))
        self._norm = NormSpec(config.rms_norm_eps).build(weights, "model.norm", hidden)
        self._pre = build.linear(LinearSpec({"pre_projection": hidden}, 2 * backbone))
        self._post = build.linear(LinearSpec({"post_projection": backbone}, hidden))
        # Its inputs are the target's embeddings, so its own serve only as a tied LM head.
        tied = files.config.get("tie_word_embeddings", bool, True)
        if "lm_head.weight" in files.tensors or not tied:
            weights.ignore(["model.embed_tokens.weight"])
            self.logits = build.linear(LinearSpec({"lm_head": spec.vocab}, hidden))
        else:
            self.logits = build.linear(LinearSpec({"model.embed_tokens": spec.vocab}, hidden))
        self._target = target

    def forward(
        self, batch: Batch, verified: Tensor, draft_states: Tensor, theirs: Sequence[StateView]
    ) -> tuple[Tensor, Tensor]:
        """Returns the states for the LM head, and the next level's draft states.

        `verified` [requests] counts the tokens that have KV, which is also the root's position.
        """
        batch = _at_root(batch, verified.clamp(1, self._target.spec.context - 1))
        joined = torch.cat([self._target.embed(batch.tokens), draft_states], 1)
        stream = ResidualStream(self._pre(joined), self._target.kernels)
        for layer, read in zip(self.layers, self.reads, strict=True):
            cache = theirs[read]
            assert isinstance(cache, PagedKV)
            layer.finish(stream, layer.mixer(layer.mixer_input(stream), batch, cache), batch)
        states = stream.normalized(self._norm)
        return states, self._post(states)


def _at_root(batch: Batch, root: Tensor) -> Batch:
    """Gives every token the root's position, and the window of the token before the root."""
    metadata = replace(
        batch.metadata,
        context_lens=root - 1,
        draft_offsets=torch.ones_like(root),
        ancestors=torch.zeros_like(batch.tokens),
    )
    positions = root.repeat_interleave(len(batch.tokens) // len(root))
    return Batch(batch.tokens, positions, batch.req_indices, batch.kv_indices, metadata)


def _text_config(files: HeadFiles) -> Any:
    values = {"model_type": "gemma4_text"} | files.config.get("text_config", dict)
    if values["model_type"] not in gemma4.FAMILY.model_types:
        raise UnsupportedSetting(f"model_type={values['model_type']!r}")
    try:
        return AutoConfig.for_model(**values)
    except Exception as error:  # Config validation has its own hierarchy of errors.
        raise BatchspecError(f"cannot read the config of {files.name}: {error}") from error
