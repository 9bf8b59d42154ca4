"""A trainable GLIDE head of one layer. At every step it sees the target's KV before the anchor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchspec.cache.spec import KVSpec
from batchspec.core.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.training.attention import masked_attention
from batchspec.training.student import Layer, Rotary, Student, inverse_size, projections
from batchspec.training.teacher import TeacherBatch


class GlideStudent(Student):
    """It has no sliding window, so a token's place in its row is its position."""

    reads_kv = True

    def __init__(self, target: Decoder, ids: Tensor) -> None:
        super().__init__(target, ids)
        spec, theirs = target.spec, target.attention[-1]
        if not isinstance(target.states[-1], KVSpec):
            raise BatchspecError(f"GLIDE reads the last layer's KV, which {spec.name} lacks")
        self._theirs, self._rotated = theirs, Rotary(theirs, target)
        wide = theirs.heads * theirs.head_dim
        self.layer = Layer(target, inputs=spec.hidden)
        self.cross_attn = projections(q=(spec.hidden, wide), o=(wide, spec.hidden))
        self._embedding = target.embedding
        # These are folded into the weights when saved.
        self._embedding_scale = self._query_scale = self._value_scale = torch.ones(())

    def calibrate(self, batches: Iterator[TeacherBatch]) -> None:
        teacher = next(batches)
        keys, values = map(inverse_size, teacher.keys_and_values.unbind(2))
        group = self._theirs.heads // self._theirs.kv_heads
        self._embedding_scale = inverse_size(self._embedding[teacher.tokens]).median()
        self._query_scale = keys.median()
        self._value_scale = values.repeat_interleave(group, 0).flatten()

    def steps(self, teacher: TeacherBatch) -> Iterator[Tensor]:
        layer, tokens = self.layer, teacher.tokens
        embedded = self._embedding[tokens].float() * self._embedding_scale
        x = layer.input_layernorm(embedded)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        kv = layer.keys_and_values(x, places.clamp(max=self.spec.context - 1))

        # Self-attention does not depend on the anchor, so all steps share it.
        read = teacher.places[:, :, None]
        queries = layer.queries(x.take_along_dim(read, 1), teacher.places)
        own = layer.self_attn["o_proj"](masked_attention(queries, kv, places <= read))
        residual = embedded.take_along_dim(read, 1) + own
        queries = self._rotated(self.cross_attn["q_proj"](residual), teacher.places)
        queries = queries * self._query_scale
        verified = places < teacher.at(read, 0)
        for step in range(teacher.steps):
            cross = masked_attention(teacher.at(queries, step), teacher.keys_and_values, verified)
            delta = self.cross_attn["o_proj"](cross * self._value_scale)
            yield self.lm_head(self.norm(layer.with_mlp(teacher.at(residual, step) + delta)))

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config, tensors = self._common(self.layer)
        config |= {
            "architectures": ["GlideLlamaForCausalLM"],
            "large_hidden_size": self._theirs.heads * self._theirs.head_dim,
            "large_num_attention_heads": self._theirs.heads,
            "cross_rope_parameters": self._theirs.rope,
        }
        cross = self.cross_attn.state_dict()
        return config, tensors | {
            "model.embed_tokens.weight": self._embedding.float() * self._embedding_scale,
            "model.layers.0.cross_attn.q_proj.weight": cross["q_proj.weight"] * self._query_scale,
            "model.layers.0.cross_attn.o_proj.weight": cross["o_proj.weight"] * self._value_scale,
            "model.norm.weight": self.norm.weight,
            **self.layer.state_dict(prefix="model.layers.0."),
        }
