"""Drafts a whole chain in one pass of a DFlash or DSpark head."""

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_DRAFTS
from batchspec.device.padding import PART_ROWS
from batchspec.drafters.accepted import kept_batch
from batchspec.drafters.confidence import GRADES, kinds_of, priors
from batchspec.drafters.heads.dflash import DFlashHead, read_dflash
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.protocol import Brief, Builder, DraftContext, Needs
from batchspec.layers.batch import Accepted, Batch, Drafts, RequestRows
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import Segments
from batchspec_kernels.attention.paging import slots_of


def prepare(brief: Brief) -> Builder:
    options, source = brief.options, HeadSource(brief, read_dflash)
    most = source.outline.block.most_drafts
    width = min(most, MAX_DRAFTS) if options.tokens == "auto" else options.tokens
    if width > most:
        raise BatchspecError(
            f"drafter.tokens={width}, but {options.name} was trained for {most} drafts a block"
        )
    return lambda on: DFlashDrafter(width, DFlashHead(*source.load(on)), on.kernels)


class DFlashDrafter:
    branches = False
    rivals = 1

    def __init__(self, width: int, head: DFlashHead, kernels: Kernels) -> None:
        """A width below the head's most runs a shorter block."""
        self.width = width
        self.depths: tuple[int, ...] = (width,)
        self.priors = priors()
        self.needs = Needs(kv_spec=head.spec, taps=head.taps, rows=width + head.block.first_draft)
        self._head, self._kernels = head, kernels

    def propose(self, context: DraftContext, rows: Tensor, limits: Tensor, depth: int) -> Drafts:
        state, block, size = context.rows, self._head.block, self.needs.rows
        newest = (state.lengths[rows] - 1).clamp(min=0)
        anchors = state.tokens[rows, newest].long()
        column = torch.arange(size, device=rows.device)
        counts = (limits + block.first_draft) * (limits > 0)
        used = column < counts[:, None]
        index = (newest[:, None] + column) * used
        tokens = anchors[:, None].where(column == 0, block.mask_token).flatten()
        slots = slots_of(state.page_table, rows[:, None], index).masked_fill(~used, -1)
        starts = torch.arange(len(rows), device=rows.device) * size
        no_tree = torch.zeros_like(tokens)
        segments = Segments(rows, starts, counts, newest, counts, no_tree, state.page_table)
        batch = Batch(tokens, index.flatten(), slots.flatten(), segments)
        states = self._head.forward(batch, (newest + counts).repeat_interleave(size), context.cache)
        states = states.view(len(rows), size, -1)[:, block.first_draft :]

        # Slices of whole requests bound the logits' memory. An even size keeps them aligned.
        step = PART_ROWS // self.width // 2 * 2
        slices = zip(*(t.split(step) for t in (states, rows, newest, anchors)), strict=True)
        guesses = [self._guess(state, *part) for part in slices]
        drafts, chances = (torch.cat(parts) for parts in zip(*guesses, strict=True))

        level = column[: self.width].expand_as(drafts)
        previous = torch.cat([anchors[:, None], drafts[:, :-1]], 1)
        confidence = self._head.confidence(states.flatten(0, 1), previous.flatten())
        grades = level // 2 if confidence is None else (confidence * GRADES).long().view_as(level)
        kinds = kinds_of(chances, grades).masked_fill(level >= limits[:, None], -1)
        return Drafts(drafts, level - 1, kinds)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        kept, sources = kept_batch(context.rows, batch, accepted)
        self._head.remember(kept, context.taps[sources], context.cache)

    def _guess(
        self, state: RequestRows, states: Tensor, rows: Tensor, newest: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens and log chances, [requests, width], from states [requests, width, hidden]."""
        vocabulary, markov = self._head.vocabulary, self._head.markov
        logits = vocabulary.logits(states.flatten(0, 1))

        def rank(logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            return self._kernels.rank_drafts(
                logits, vocabulary.ids, rows, positions, state.keys, state.settings, 1
            )

        if markov is None:
            positions = newest[:, None] + 1 + torch.arange(self.width, device=rows.device)
            tokens, chances = rank(logits, rows.repeat_interleave(self.width), positions.flatten())
            return tokens.view_as(positions), chances.view_as(positions)
        guesses = []
        for slot, base in enumerate(logits.view(len(rows), self.width, -1).unbind(1)):
            biased = torch.addmm(base, markov.source[previous], markov.bias.T)
            guesses.append(rank(biased, rows, newest + 1 + slot))
            previous = guesses[-1][0][:, 0]
        tokens, chances = (torch.cat(parts, 1) for parts in zip(*guesses, strict=True))
        return tokens, chances
