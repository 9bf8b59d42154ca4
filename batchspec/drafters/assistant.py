"""Drafts from a Gemma 4 assistant, which reads the target's paged KV and keeps none of its own."""

from torch import Tensor

from batchspec.drafters.heads.assistant import AssistantHead
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.neural.accepted import accepted_batch, last_tokens
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted
from batchspec.drafters.tree.drafter import TreeDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Batch
from batchspec.models.protocol import Model


def prepare(setup: DrafterConfig) -> Builder:
    shape, source = TreeShape.of(setup.options), HeadSource(setup, AssistantHead)
    return lambda target: AssistantDrafter(shape, source.load(target), target)


def layers_read(setup: DrafterConfig) -> list[int]:
    return HeadSource(setup, AssistantHead).outline.reads


class AssistantDrafter(TreeDrafter):
    def __init__(self, shape: TreeShape, head: AssistantHead, target: Model) -> None:
        super().__init__(shape, target.kernels, head.logits, None)
        self.needs = DrafterNeeds(
            activation_width=max(layer.activation_width for layer in head.layers),
            aux_layers=(target.spec.layers,),
            draft_state_size=target.spec.hidden,
            lookahead=1,  # Its window ends before the root, so the cache must keep one more key.
            slots=shape.slots,
            tokens_per_pass=shape.top_k,
        )
        self._head = head

    def expand(
        self, context: DraftContext, batch: Batch, draft_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        verified = context.requests.cached[batch.metadata.req_indices]
        return self._head.forward(batch, verified, draft_states, context.target_cache)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        """Keeps the target's final state from which each request's newest token was sampled."""
        kept, sources = accepted_batch(context.requests, batch, accepted)
        last = sources[last_tokens(kept)]
        context.draft_states[kept.metadata.req_indices] = context.aux_states[last, 0]
