"""Drafts from an EAGLE head, which continues the target's hidden states."""

from torch import Tensor

from batchspec.drafters.accepted import accepted_batch
from batchspec.drafters.heads.eagle import EagleHead, read_eagle
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.tree.drafter import TreeDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Accepted, Batch
from batchspec_kernels import Kernels


def prepare(setup: DrafterConfig) -> Builder:
    shape, source = TreeShape.of(setup.options), HeadSource(setup, read_eagle)
    return lambda on: EagleDrafter(shape, EagleHead(*source.load(on)), on.kernels)


class EagleDrafter(TreeDrafter):
    def __init__(self, shape: TreeShape, head: EagleHead, kernels: Kernels) -> None:
        super().__init__(shape, kernels, head.vocabulary.logits, head.vocabulary.ids)
        self.needs = DrafterNeeds(
            kv_spec=head.spec,
            taps=head.taps,
            features=head.spec.hidden,
            lookahead=1,
            slots=shape.slots,
            tokens_per_pass=shape.top_k,
        )
        self._head = head

    def expand(
        self, context: DraftContext, batch: Batch, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._head.forward(batch, features, context.cache)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Replace what drafting wrote by rows made from the target's real states.

        The last of them is the next root. Only its features are kept, so that a step without
        drafts pays for no more than the KV.
        """
        kept, sources = accepted_batch(context.requests, batch, accepted, shift=1)
        features = self._head.features(context.taps[sources])
        self._head.remember(kept, features, context.cache)
        metadata = kept.metadata
        last = (metadata.query_starts + metadata.query_lens - 1).clamp(min=0)
        context.features[metadata.req_indices] = features[last]
