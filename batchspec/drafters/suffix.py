"""Drafts from text already seen: the request's own history and the job's other outputs."""

import torch
from torch import Tensor

from batchspec.drafters.protocol import Brief, Builder, DraftContext, Needs
from batchspec.layers.batch import Accepted, Batch, Drafts
from batchspec_kernels import Kernels
from batchspec_kernels.spec.ngrams import BAND_ODDS, KIND_SHAPE, LOWEST_ODDS

_AUTO_WIDTH = 8
# Half is for the running requests' own n-grams, eight a token; new entries overwrite old ones.
_TABLE_ENTRIES = {"cuda": 2**25, "cpu": 2**22}


def prepare(brief: Brief) -> Builder:
    tokens = brief.options.tokens
    width = _AUTO_WIDTH if tokens == "auto" else tokens
    return lambda on: SuffixDrafter(width, on.kernels, on.device)


class SuffixDrafter:
    branches = False
    rivals = 1
    needs = Needs()

    def __init__(self, width: int, kernels: Kernels, device: torch.device) -> None:
        self.width = width
        self.depths: tuple[int, ...] = (width,)  # a deeper lookup costs next to nothing
        scopes, bands = KIND_SHAPE
        odds = LOWEST_ODDS + BAND_ODDS * (torch.arange(bands) + 0.5)
        self.priors = odds.sigmoid().repeat(scopes)
        self._kernels = kernels
        self._table = torch.zeros(_TABLE_ENTRIES[device.type], dtype=torch.int64, device=device)

    def propose(self, context: DraftContext, rows: Tensor, limits: Tensor, depth: int) -> Drafts:
        state = context.rows
        tokens, kinds = self._kernels.continue_ngrams(
            *(self._table, state.tokens, rows, state.serials, state.lengths, limits),
            *(state.keys, state.settings, self.width),
        )
        parents = torch.arange(-1, self.width - 1, device=rows.device).expand_as(tokens)
        return Drafts(tokens, parents, kinds)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        state, rows = context.rows, batch.segments.rows
        ends = state.lengths[rows]
        new = ends - accepted.counts
        # The prompt is recorded whole with the first token, as cached prefixes pass in no batch.
        own_from = new.masked_fill(accepted.first, 0)
        self._kernels.record_ngrams(
            self._table, state.tokens, rows, state.serials, own_from, new, ends
        )
