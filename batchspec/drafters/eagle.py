"""Drafts from an EAGLE head, which continues the target's hidden states."""

from dataclasses import replace

from torch import Tensor

from batchspec.drafters.heads.eagle import EagleHead
from batchspec.drafters.heads.mtp import MtpHead
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.neural.accepted import accepted_batch, last_tokens
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted
from batchspec.drafters.tree.drafter import TreeDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels


def prepare(setup: DrafterConfig) -> Builder:
    shape, source = TreeShape.of(setup.options), HeadSource(setup, EagleHead)
    return lambda target: EagleDrafter(shape, source.load(target), target.kernels)


class EagleDrafter(TreeDrafter):
    def __init__(self, shape: TreeShape, head: EagleHead | MtpHead, kernels: Kernels) -> None:
        super().__init__(shape, kernels, head.vocabulary.logits, head.vocabulary.ids)
        self.needs = DrafterNeeds(
            # A sliding layer reads only its window, but keeps its pages with the target's. A group
            # of one layer would shrink every block of the cache to one layer's page.
            states=[replace(layer.mixer.state, window=0) for layer in head.layers],
            activation_width=head.layers[0].activation_width,
            aux_layers=head.aux_layers,
            draft_state_size=head.hidden,
            lookahead=1,
            slots=shape.slots,
            tokens_per_pass=shape.top_k,
        )
        self._head = head

    def expand(
        self, context: DraftContext, batch: Batch, draft_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._head.forward(batch, draft_states, context.cache)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Replaces the KV that drafting wrote by KV made from the target's real states.

        The last token is the next root. Only its draft state is kept, so a step without drafts
        pays for no more than the KV.
        """
        kept, sources = accepted_batch(context.requests, batch, accepted, shift=1)
        draft_states = self._head.combine(context.aux_states[sources])
        self._head.write_kv(kept, draft_states, context.cache)
        context.draft_states[kept.metadata.req_indices] = draft_states[last_tokens(kept)]
