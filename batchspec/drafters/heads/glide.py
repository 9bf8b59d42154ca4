"""GLIDE: a small Llama whose layers also attend to the target's KV.

Layer j of N reads the target's layer L - N + j, as in the paper's code.
"""

from collections.abc import Sequence

from torch import Tensor

from batchspec.cache.spec import StateView
from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.config import HeadLayers, require_same, rope_of
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.drafters.heads.vocabulary import Vocabulary
from batchspec.layers.attention import Attention, AttentionSpec, attend
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.layers.rotary import Rope, is_proportional
from batchspec.models.decoder import Decoder
from batchspec_kernels.attention.paging import PagedKV


class _CrossAttention:
    """It has only queries of its own, and reads one layer of the target's cache."""

    def __init__(
        self, build: LayerBuilder, module: str, theirs: AttentionSpec, rope: Rope, hidden: int
    ) -> None:
        wide = theirs.heads * theirs.head_dim
        self._head_dim, self._kernels = theirs.head_dim, build.kernels
        self._q_proj = build.linear(LinearSpec({f"{module}.q_proj": wide}, hidden))
        self._o_proj = build.linear(LinearSpec({f"{module}.o_proj": hidden}, wide))
        # Queries are not rotated where the target's keys are not.
        self._cos_sin = build.cos_sin(rope if theirs.rope else None, theirs.head_dim)
        self._proportional = is_proportional(rope)

    def __call__(self, x: Tensor, batch: Batch, cache: PagedKV, kv_lens: Tensor) -> Tensor:
        q = self._q_proj(x).view(len(x), -1, self._head_dim)
        places = (batch.positions, batch.req_indices, batch.kv_indices)
        self._kernels.rope_and_store(
            q, *places, self._cos_sin, None, proportional=self._proportional
        )
        return self._o_proj(attend(self._kernels, q, batch, cache, kv_lens=kv_lens).flatten(1))


class GlideHead:
    """In both passes, `kv_lens` [tokens] is how many of the target's keys each token sees."""

    def __init__(self, files: HeadFiles, target: Decoder, build: LayerBuilder) -> None:
        config, shape = files.config, HeadLayers.read(files.config, target.spec, qk_norm=False)
        mixers = [layer.mixer for layer in target.layers[-len(shape.attention) :]]
        read = [mixer.spec for mixer in mixers if isinstance(mixer, Attention)]
        if len(read) < len(mixers):
            raise BatchspecError(
                f"{files.name} reads the KV of the last {len(mixers)} layers of "
                f"{target.spec.name}, but some of those are recurrent"
            )
        last = read[-1]
        for key, default, wanted in [
            ("large_hidden_size", 4096, last.heads * last.head_dim),
            ("large_num_attention_heads", 32, last.heads),
        ]:
            require_same(config, key, config.size(key, default), wanted, target.spec)
        if (count := len(shape.attention)) > len(target.layers):
            raise BatchspecError(
                f"{files.name} has more layers than {target.spec.name}, whose KV it reads"
            )
        # Published heads were trained with base 10000, whatever their target's.
        rope = rope_of(
            Config(files.name, config.get("cross_rope_parameters", dict, {})), partial=True
        )
        modules = [f"model.layers.{index}" for index in range(count)]
        self.vocabulary = Vocabulary(
            files, build.weights, shape.hidden, target, True, embedding="model.embed_tokens"
        )
        self.layers = [shape.layer(build, module, index) for index, module in enumerate(modules)]
        self._cross = [
            _CrossAttention(build, f"{module}.cross_attn", theirs, rope, shape.hidden)
            for module, theirs in zip(modules, read, strict=True)
        ]
        self._norm = shape.norm.build(build.weights, "model.norm", shape.hidden)
        self._kernels = build.kernels

    def forward(
        self, batch: Batch, kv_lens: Tensor, cache: Sequence[PagedKV], theirs: Sequence[StateView]
    ) -> Tensor:
        return self._run(len(self.layers), batch, kv_lens, cache, theirs).normalized(self._norm)

    def write_kv(
        self, batch: Batch, kv_lens: Tensor, cache: Sequence[PagedKV], theirs: Sequence[StateView]
    ) -> None:
        """In a one-layer head, the KV depends on the tokens alone."""
        stream = self._run(len(self.layers) - 1, batch, kv_lens, cache, theirs)
        self.layers[-1].mixer.write_kv(self.layers[-1].mixer_input(stream), batch, cache[-1])

    def _run(
        self,
        layers: int,
        batch: Batch,
        kv_lens: Tensor,
        cache: Sequence[PagedKV],
        theirs: Sequence[StateView],
    ) -> ResidualStream:
        stream = ResidualStream(self.vocabulary.embedding[batch.tokens], self._kernels)
        for index, layer in enumerate(self.layers[:layers]):
            mixed = layer.mixer(layer.mixer_input(stream), batch, cache[index])
            stream.add(layer.mixer.out_proj(mixed))
            read = theirs[index - len(self.layers)]
            assert isinstance(read, PagedKV)
            stream.add(self._cross[index](stream.summed(), batch, read, kv_lens))
            stream.add(layer.mlp(stream, layer.mlp_norm, batch))
        return stream
