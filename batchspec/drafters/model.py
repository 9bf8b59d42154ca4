"""Drafts from a smaller model with the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from batchspec.cache.spec import KVSpec
from batchspec.core.errors import BatchspecError
from batchspec.drafters.neural.accepted import accepted_batch
from batchspec.drafters.neural.model_source import find_draft_model
from batchspec.drafters.protocol import Builder, DraftContext, Drafter, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted, Drafts
from batchspec.drafters.tree.drafter import TreeDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Batch
from batchspec.models.decoder import outline
from batchspec.models.load import load_model
from batchspec.models.protocol import Model, forward
from batchspec_kernels.attention.paging import PagedKV


def prepare(setup: DrafterConfig) -> Builder:
    shape, (spec, source) = TreeShape.of(setup.options), find_draft_model(setup)
    if not spec.hf_reason and not all(isinstance(s, KVSpec) for s in outline(spec).states):
        raise BatchspecError(f"{spec.name} has recurrent layers, so it cannot be a draft model")

    def build(target: Model) -> Drafter:
        model = load_model(spec, source, target.dtype, target.device, invariant=False)
        return ModelDrafter(shape, model, target.spec.vocab)

    return build


class ModelDrafter(TreeDrafter):
    def __init__(self, shape: TreeShape, model: Model, target_vocab: int) -> None:
        vocab = min(model.spec.vocab, target_vocab)  # Models pad one vocabulary differently.
        super().__init__(shape, model.kernels, lambda x: model.logits(x)[:, :vocab], None)
        self.needs = DrafterNeeds(
            states=[state for state in model.states if isinstance(state, KVSpec)],
            activation_width=model.activation_width,
            syncs=model.syncs,
            slots=shape.slots,
            tokens_per_pass=shape.top_k,
        )
        self._model = model

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        room = self._model.spec.context + 1 - context.requests.lengths[req_indices]
        return super().propose(context, req_indices, limits.minimum(room), depth)

    def expand(
        self, context: DraftContext, batch: Batch, draft_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._forward(batch, context.cache), draft_states

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        # This gives the draft model KV in exactly the slots that the target has, through prefill,
        # shared prefixes, undrafted steps and fully accepted chains.
        self._forward(accepted_batch(context.requests, batch, accepted)[0], context.cache)

    def _forward(self, batch: Batch, cache: Sequence[PagedKV]) -> Tensor:
        spec = self._model.spec
        tokens = batch.tokens.clamp(max=spec.vocab - 1)
        positions = batch.positions.clamp(max=spec.context - 1)  # It drafts nothing beyond.
        return forward(self._model, replace(batch, tokens=tokens, positions=positions), cache)
