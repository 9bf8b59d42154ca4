"""GLIDE: a small Llama whose layers also attend to the target's KV. Layer j of N reads the
target's layer L - N + j, as in the paper's code.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import layer_spec, require_same, rope_of
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.drafters.heads.vocabulary import StoredVocabulary, read_vocabulary, weights_of
from batchspec.layers.batch import Batch
from batchspec.layers.rotary import cos_sin_table
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec, check_fused
from batchspec.models.stack import Stack
from batchspec.models.weights import Layer, Linear


@dataclass(frozen=True)
class GlideWeights:
    spec: ModelSpec
    cross_spec: ModelSpec  # the target's, with the RoPE of the head's queries
    vocabulary: StoredVocabulary
    layers: tuple[Layer, ...]
    cross: tuple[tuple[Linear, Linear], ...]  # per layer: the query and the output projection
    norm: Tensor


def read_glide(files: HeadFiles, target: ModelSpec, blanks: Blanks) -> GlideWeights:
    config, wide = files.config, target.heads * target.head_dim
    spec = layer_spec(config, target, qk_norm=False)
    for key, default, wanted in [
        ("large_hidden_size", 4096, wide),
        ("large_num_attention_heads", 32, target.heads),
    ]:
        require_same(config, key, config.size(key, default), wanted, target)
    if spec.layers > target.layers:
        raise BatchspecError(f"{files.name} has more layers than {target.name}, whose KV it reads")
    # Published heads were trained with base 10000, whatever their target's.
    rope = rope_of(Config(files.name, config.get("cross_rope_parameters", dict, {})))
    prefixes = [f"model.layers.{index}" for index in range(spec.layers)]
    ends = {"needs_head": True, "needs_embedding": True}
    weights = GlideWeights(
        spec=spec,
        cross_spec=check_fused(replace(target, name=files.name, rope=rope)),
        vocabulary=read_vocabulary(
            files, blanks, spec, target, embedding="model.embed_tokens", **ends
        ),
        layers=tuple(blanks.layer(prefix, spec) for prefix in prefixes),
        cross=tuple(
            (
                blanks.linear({f"{prefix}.cross_attn.q_proj": wide}, spec.hidden),
                blanks.linear({f"{prefix}.cross_attn.o_proj": spec.hidden}, wide),
            )
            for prefix in prefixes
        ),
        norm=blanks.weight("model.norm", spec.hidden),
    )
    blanks.fill(weights_of(files))
    return weights


class GlideHead:
    """In both passes, `kv_lens` [tokens] is how many of the target's keys each token sees."""

    def __init__(self, weights: GlideWeights, target: Decoder) -> None:
        self.spec = weights.spec
        self.vocabulary = weights.vocabulary.joined_to(target)
        self._cross, self._cross_spec, self._norm = weights.cross, weights.cross_spec, weights.norm
        self._kernels = target.kernels
        self._cos_sin = cos_sin_table(
            weights.cross_spec.rope,
            weights.cross_spec.head_dim,
            weights.cross_spec.context,
            target.device,
        )
        self._stack = Stack(weights.spec, weights.layers, target.kernels)

    def forward(self, batch: Batch, kv_lens: Tensor, cache: Tensor, theirs: Tensor) -> Tensor:
        residual, delta = self._run(self.spec.layers, batch, kv_lens, cache, theirs)
        return self._stack.norm(residual, delta, self._norm)

    def remember(self, batch: Batch, kv_lens: Tensor, cache: Tensor, theirs: Tensor) -> None:
        """Write the tokens' KV, which in a one-layer head depends on the tokens alone."""
        stack, last = self._stack, self.spec.layers - 1
        residual, delta = self._run(last, batch, kv_lens, cache, theirs)
        x = stack.norm(residual, delta, stack.layers[last].attention_norm)
        stack.remember(last, x, batch, cache)

    def _run(
        self, layers: int, batch: Batch, kv_lens: Tensor, cache: Tensor, theirs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        stack = self._stack
        residual, delta = self.vocabulary.embedding[batch.tokens], None
        for index in range(layers):
            x = stack.norm(residual, delta, stack.layers[index].attention_norm)
            residual += stack.attend(index, x, batch, cache, stack.plan(batch))
            glance = self._glance(index, residual, batch, kv_lens, theirs)
            delta = stack.mlp(index, residual, glance)
        return residual, delta

    def _glance(
        self, index: int, x: Tensor, batch: Batch, kv_lens: Tensor, theirs: Tensor
    ) -> Tensor:
        (query, output), spec, kernels = self._cross[index], self._cross_spec, self._kernels
        q = self._stack.multiply(x, query).view(len(x), spec.heads, spec.head_dim)
        kernels.rope_and_store(
            q, batch.positions, batch.slots, self._cos_sin, None, None, None, 0.0
        )
        tiles = kernels.plan_attention(batch.metadata, spec.heads, spec.kv_heads, spec.head_dim)
        kv = theirs[index - self.spec.layers]
        mixed = kernels.paged_attention(q, kv, batch.metadata, tiles, 0, kv_lens)
        return self._stack.multiply(mixed.flatten(1), output)
