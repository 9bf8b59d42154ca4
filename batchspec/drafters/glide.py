"""Drafts from a GLIDE head, which reads the target's paged KV in place."""

from torch import Tensor

from batchspec.drafters.heads.glide import GlideHead
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.neural.accepted import accepted_batch
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted
from batchspec.drafters.tree.drafter import TreeDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels


def prepare(setup: DrafterConfig) -> Builder:
    shape, source = TreeShape.of(setup.options), HeadSource(setup, GlideHead)
    return lambda target: GlideDrafter(shape, source.load(target), target.kernels)


def layers_read(setup: DrafterConfig) -> range:
    layers = setup.target.layers
    return range(layers - len(HeadSource(setup, GlideHead).outline.layers), layers)


class GlideDrafter(TreeDrafter):
    def __init__(self, shape: TreeShape, head: GlideHead, kernels: Kernels) -> None:
        super().__init__(shape, kernels, head.vocabulary.logits, head.vocabulary.ids)
        self.needs = DrafterNeeds(
            states=[layer.mixer.state for layer in head.layers],
            activation_width=head.layers[0].activation_width,
            target_kv_layers=len(head.layers),
            slots=shape.slots,
            tokens_per_pass=shape.top_k,
        )
        self._head = head

    def expand(
        self, context: DraftContext, batch: Batch, draft_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The target has not seen the root yet.
        verified = context.requests.cached[batch.metadata.req_indices]
        kv_lens = verified.repeat_interleave(len(batch.tokens) // len(verified))
        return self._head.forward(batch, kv_lens, context.cache, context.target_cache), draft_states

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        kept, _ = accepted_batch(context.requests, batch, accepted)
        # Each token sees what it would as a root, so its KV does not depend on how it got here.
        kv_lens = kept.positions.clamp(min=1)
        self._head.write_kv(kept, kv_lens, context.cache, context.target_cache)
