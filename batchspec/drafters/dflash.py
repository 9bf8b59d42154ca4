"""Drafts a whole chain in one pass of a DFlash or DSpark head."""

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_DRAFTS
from batchspec.device.padding import PART_ROWS
from batchspec.drafters.accepted import accepted_batch
from batchspec.drafters.confidence import GRADES, buckets_of, priors
from batchspec.drafters.heads.dflash import DFlashHead, read_dflash
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.layers.batch import Accepted, Batch, Drafts, RequestStates
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import slots_of


def prepare(setup: DrafterConfig) -> Builder:
    options, source = setup.options, HeadSource(setup, read_dflash)
    most = source.outline.block.most_drafts
    max_drafts = min(most, MAX_DRAFTS) if options.tokens == "auto" else options.tokens
    if max_drafts > most:
        raise BatchspecError(
            f"drafter.tokens={max_drafts}, but {options.name} was trained for {most} drafts a block"
        )
    return lambda on: DFlashDrafter(max_drafts, DFlashHead(*source.load(on)), on.kernels)


class DFlashDrafter:
    branches = False
    num_proposers = 1

    def __init__(self, max_drafts: int, head: DFlashHead, kernels: Kernels) -> None:
        """A width below the head's most runs a shorter block."""
        self.max_drafts = max_drafts
        self.depths: tuple[int, ...] = (max_drafts,)
        self.priors = priors()
        self.needs = DrafterNeeds(
            kv_spec=head.spec, taps=head.taps, tokens_per_pass=max_drafts + head.block.first_draft
        )
        self._head, self._kernels = head, kernels

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        state, block, size = context.requests, self._head.block, self.needs.tokens_per_pass
        newest = (state.lengths[req_indices] - 1).clamp(min=0)
        anchors = state.tokens[req_indices, newest].long()
        column = torch.arange(size, device=req_indices.device)
        counts = (limits + block.first_draft) * (limits > 0)
        used = column < counts[:, None]
        index = (newest[:, None] + column) * used
        tokens = anchors[:, None].where(column == 0, block.mask_token).flatten()
        slots = slots_of(state.page_table, req_indices[:, None], index).masked_fill(~used, -1)
        starts = torch.arange(len(req_indices), device=req_indices.device) * size
        no_tree = torch.zeros_like(tokens)
        metadata = AttentionMetadata(
            req_indices, starts, counts, newest, counts, no_tree, state.page_table
        )
        batch = Batch(tokens, index.flatten(), slots.flatten(), metadata)
        states = self._head.forward(batch, (newest + counts).repeat_interleave(size), context.cache)
        states = states.view(len(req_indices), size, -1)[:, block.first_draft :]

        # Slices of whole requests bound the logits' memory. An even size keeps them aligned.
        step = PART_ROWS // self.max_drafts // 2 * 2
        slices = zip(*(t.split(step) for t in (states, req_indices, newest, anchors)), strict=True)
        guesses = [self._guess(state, *part) for part in slices]
        drafts, chances = (torch.cat(parts) for parts in zip(*guesses, strict=True))

        level = column[: self.max_drafts].expand_as(drafts)
        previous = torch.cat([anchors[:, None], drafts[:, :-1]], 1)
        confidence = self._head.confidence(states.flatten(0, 1), previous.flatten())
        grades = level // 2 if confidence is None else (confidence * GRADES).long().view_as(level)
        buckets = buckets_of(chances, grades).masked_fill(level >= limits[:, None], -1)
        return Drafts(drafts, level - 1, buckets)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        kept, sources = accepted_batch(context.requests, batch, accepted)
        self._head.remember(kept, context.taps[sources], context.cache)

    def _guess(
        self,
        state: RequestStates,
        states: Tensor,
        req_indices: Tensor,
        newest: Tensor,
        previous: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Tokens and log chances, [requests, width], from states [requests, width, hidden]."""
        vocabulary, markov = self._head.vocabulary, self._head.markov
        logits = vocabulary.logits(states.flatten(0, 1))

        def rank(logits: Tensor, req_indices: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            return self._kernels.rank_drafts(
                logits, vocabulary.ids, req_indices, positions, state.keys, state.settings, 1
            )

        if markov is None:
            positions = (
                newest[:, None] + 1 + torch.arange(self.max_drafts, device=req_indices.device)
            )
            tokens, chances = rank(
                logits, req_indices.repeat_interleave(self.max_drafts), positions.flatten()
            )
            return tokens.view_as(positions), chances.view_as(positions)
        guesses = []
        for slot, base in enumerate(logits.view(len(req_indices), self.max_drafts, -1).unbind(1)):
            biased = torch.addmm(base, markov.source[previous], markov.bias.T)
            guesses.append(rank(biased, req_indices, newest + 1 + slot))
            previous = guesses[-1][0][:, 0]
        tokens, chances = (torch.cat(parts, 1) for parts in zip(*guesses, strict=True))
        return tokens, chances
