"""Drafts from a smaller model with the target's tokenizer, sampled with the target's noise."""

from dataclasses import replace

import torch
from torch import Tensor

from batchspec.batch import Accepted, Batch, Drafts
from batchspec.drafters.protocol import DraftContext
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec
from batchspec_kernels.attention import Segments
from batchspec_kernels.paging import slots_of

AUTO_WIDTH = 5
_KINDS = 16  # bands of the draft model's own probability for its draft


class ModelDrafter:
    branches = False

    def __init__(self, width: int, model: Decoder, target_vocab: int) -> None:
        self.width = width
        self.depths = tuple(range(1, width + 1))
        self.priors = torch.linspace(0.4, 0.95, _KINDS)
        self.kv_spec: ModelSpec | None = model.spec
        self._model = model
        self._vocab = min(model.spec.vocab, target_vocab)  # models pad one vocabulary differently

    def propose(self, context: DraftContext, rows: Tensor, limits: Tensor, depth: int) -> Drafts:
        state, model = context.rows, self._model
        tokens, kinds = (
            rows.new_zeros(len(rows), self.width),
            rows.new_full((len(rows), self.width), -1),
        )
        newest = (state.lengths[rows] - 1).clamp(min=0)
        limits = limits.minimum(model.spec.context - newest)
        token = state.tokens[rows, newest].long()
        starts, no_drafts = torch.arange(len(rows), device=rows.device), torch.zeros_like(rows)
        for level in range(depth):
            live = limits > level
            count, index = live.long(), (newest + level) * live
            segments = Segments(rows, starts, count, index, count, no_drafts, state.page_table)
            slots = slots_of(state.page_table, rows, index).masked_fill(~live, -1)
            states = self._forward(Batch(token, index, slots, segments), context.cache)
            logits = model.logits(states)[:, : self._vocab]
            token = model.kernels.sample(logits, rows, index + 1, state.keys, state.settings)
            token = token.clamp(min=0)
            chance = logits.softmax(1).gather(1, token[:, None])[:, 0].float().nan_to_num()
            tokens[:, level] = token
            kinds[:, level] = (chance * _KINDS).long().clamp(max=_KINDS - 1).masked_fill(~live, -1)
        parents = torch.arange(-1, self.width - 1, device=rows.device).expand_as(tokens)
        return Drafts(tokens, parents, kinds)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        # Running the target's batch gives the draft model KV in exactly the slots that the target
        # has, through prefill, shared prefixes, undrafted steps and fully accepted chains.
        self._forward(batch, context.cache)

    def _forward(self, batch: Batch, cache: Tensor) -> Tensor:
        spec = self._model.spec
        tokens = batch.tokens.clamp(max=spec.vocab - 1)
        positions = batch.positions.clamp(max=spec.context - 1)  # it drafts nothing beyond
        return self._model.forward(replace(batch, tokens=tokens, positions=positions), cache)
