"""A decoder layer: a token mixer and a feed-forward layer, each on a residual branch."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from batchspec.cache.spec import StateSpec
from batchspec.layers.attention import Attention, AttentionSpec
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Activations, Linear
from batchspec.layers.norm import NormSpec, ResidualStream
from batchspec_kernels.gemm.norm import RMSNorm


class TokenMixer(Protocol):
    """The only kind of layer through which tokens see each other, and so the only one with state.

    It declares that state, and is handed the cache's view of it in every pass.
    """

    in_proj: Linear
    out_proj: Linear

    @property
    def state(self) -> StateSpec: ...

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Activations:
        """Returns the normalized stream, as the mixer reads it fastest."""
        ...

    def __call__(self, x: Activations, batch: Batch, cache: Any) -> Tensor:
        """Updates the state, and returns the input of `out_proj`."""
        ...


class FeedForward(Protocol):
    activation_width: int  # values that it holds at once for one token

    def __call__(self, stream: ResidualStream, norm: RMSNorm, batch: Batch | None) -> Tensor:
        """Normalizes the stream and returns the branch's output.

        `batch` is None if the stream holds only some of a batch's tokens.
        """
        ...


Mixer = TypeVar("Mixer", bound=TokenMixer, covariant=True)


@dataclass(frozen=True, kw_only=True)
class DecoderLayer(Generic[Mixer]):
    mixer_norm: RMSNorm | None  # An EAGLE-1 head's first layer has none.
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: FeedForward
    # Some families also normalize each branch's output before it joins the stream.
    mixer_out_norm: RMSNorm | None = None
    mlp_out_norm: RMSNorm | None = None
    out_scale: Tensor | None = None  # [1] It multiplies the whole stream at the end of the layer.

    def mixer_input(self, stream: ResidualStream) -> Activations:
        if self.mixer_norm is None:
            return stream.summed()
        return self.mixer.normalize(stream, self.mixer_norm)

    def finish(self, stream: ResidualStream, mixed: Tensor, batch: Batch | None = None) -> None:
        """Runs all that follows the mixing. From here on, no token depends on another."""
        stream.add(self.mixer.out_proj.gathered(mixed), self.mixer_out_norm)
        stream.add(self.mlp(stream, self.mlp_norm, batch), self.mlp_out_norm, self.out_scale)

    @property
    def activation_width(self) -> int:
        """An upper estimate of the values that the layer holds at once for one token."""
        in_proj, out_proj = self.mixer.in_proj, self.mixer.out_proj
        return (
            self.mlp.activation_width
            + 2 * in_proj.outputs
            + out_proj.inputs
            + 5 * out_proj.whole_outputs
        )


def llama_layer(
    build: LayerBuilder,
    module: str,
    hidden: int,
    norm: NormSpec,
    attention: AttentionSpec,
    mlp: FeedForward,
    inputs: int | None = None,
    mixer_norm: bool = True,
) -> DecoderLayer[Attention]:
    """Returns the pre-norm layer that most families and all draft heads use, under its names."""
    first = norm.build(build.weights, f"{module}.input_layernorm", hidden) if mixer_norm else None
    return DecoderLayer(
        mixer_norm=first,
        mixer=Attention(build, f"{module}.self_attn", attention, hidden, inputs),
        mlp_norm=norm.build(build.weights, f"{module}.post_attention_layernorm", hidden),
        mlp=mlp,
    )
