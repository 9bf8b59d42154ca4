"""Drafts a whole chain in one pass of a DFlash or DSpark head."""

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_DRAFTS
from batchspec.device.padding import PART_ROWS
from batchspec.drafters.heads.dflash import DFlashHead
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.neural.accepted import accepted_batch
from batchspec.drafters.neural.confidence import GRADES, buckets_of, priors
from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted, Drafts, RequestStates
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata


def prepare(setup: DrafterConfig) -> Builder:
    options, source = setup.options, HeadSource(setup, DFlashHead)
    most = source.outline.block.most_drafts
    max_drafts = min(most, MAX_DRAFTS) if options.tokens == "auto" else options.tokens
    if max_drafts > most:
        raise BatchspecError(
            f"drafter.tokens={max_drafts}, but {options.name} was trained for {most} drafts a block"
        )
    return lambda target: DFlashDrafter(max_drafts, source.load(target), target.kernels)


class DFlashDrafter:
    branches = False
    num_proposers = 1

    def __init__(self, max_drafts: int, head: DFlashHead, kernels: Kernels) -> None:
        """With fewer drafts than the head was trained for, it runs a shorter block."""
        self.max_drafts = max_drafts
        self.depths: tuple[int, ...] = (max_drafts,)
        self.priors = priors()
        self.needs = DrafterNeeds(
            states=[layer.mixer.state for layer in head.layers],
            activation_width=head.layers[0].activation_width,
            aux_layers=head.aux_layers,
            tokens_per_pass=max_drafts + head.block.first_draft,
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
        starts = torch.arange(len(req_indices), device=req_indices.device) * size
        no_tree = torch.zeros_like(tokens)
        # A slot that counts as a draft without ancestors has the anchor's window.
        draft_offsets = counts.clamp(max=1) if block.shared_window else counts
        metadata = AttentionMetadata(req_indices, starts, counts, newest, draft_offsets, no_tree)
        owners, kv_indices = req_indices.repeat_interleave(size), index.masked_fill(~used, -1)
        batch = Batch(tokens, index.flatten(), owners, kv_indices.flatten(), metadata)
        states = self._head.forward(batch, (newest + counts).repeat_interleave(size), context.cache)
        states = states.view(len(req_indices), size, -1)[:, block.first_draft :]

        # Slices of whole requests bound the logits' memory. An even size keeps them aligned.
        step = PART_ROWS // self.max_drafts // 2 * 2
        slices = zip(*(t.split(step) for t in (states, req_indices, newest, anchors)), strict=True)
        ranked = [self._rank_block(state, *part) for part in slices]
        drafts, logprobs = (torch.cat(parts) for parts in zip(*ranked, strict=True))

        level = column[: self.max_drafts].expand_as(drafts)
        previous = torch.cat([anchors[:, None], drafts[:, :-1]], 1)
        confidence = self._head.confidence(states.flatten(0, 1), previous.flatten())
        grades = level // 2 if confidence is None else (confidence * GRADES).long().view_as(level)
        buckets = buckets_of(logprobs, grades).masked_fill(level >= limits[:, None], -1)
        return Drafts(drafts, level - 1, buckets)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        kept, sources = accepted_batch(context.requests, batch, accepted)
        self._head.write_kv(kept, context.aux_states[sources], context.cache)

    def _rank_block(
        self,
        state: RequestStates,
        states: Tensor,
        req_indices: Tensor,
        newest: Tensor,
        previous: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns tokens and log probabilities from `states` [requests, max_drafts, hidden]."""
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
            tokens, logprobs = rank(
                logits, req_indices.repeat_interleave(self.max_drafts), positions.flatten()
            )
            return tokens.view_as(positions), logprobs.view_as(positions)
        ranked = []
        for slot, base in enumerate(logits.view(len(req_indices), self.max_drafts, -1).unbind(1)):
            biased = torch.addmm(base, markov.source[previous], markov.bias.T)
            ranked.append(rank(biased, req_indices, newest + 1 + slot))
            previous = ranked[-1][0][:, 0]
        tokens, logprobs = (torch.cat(parts, 1) for parts in zip(*ranked, strict=True))
        return tokens, logprobs
