"""Drafts from text already seen: the request's own history and the job's other outputs."""

import torch
from torch import Tensor

from batchspec.drafters.protocol import Builder, DraftContext, DrafterConfig, DrafterNeeds
from batchspec.drafters.step import Accepted, Drafts
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.spec.ngrams import BAND_ODDS, BUCKET_SHAPE, LOWEST_ODDS

_AUTO_DRAFTS = 8
# Half is for the running requests' own n-grams, eight a token; new entries overwrite old ones.
_TABLE_ENTRIES = {"cuda": 2**25, "cpu": 2**22}


def prepare(setup: DrafterConfig) -> Builder:
    tokens = setup.options.tokens
    max_drafts = _AUTO_DRAFTS if tokens == "auto" else tokens
    return lambda target: SuffixDrafter(max_drafts, target.kernels, target.device)


class SuffixDrafter:
    branches = False
    num_proposers = 1
    needs = DrafterNeeds()

    def __init__(self, max_drafts: int, kernels: Kernels, device: torch.device) -> None:
        self.max_drafts = max_drafts
        self.depths: tuple[int, ...] = (max_drafts,)  # a deeper lookup costs next to nothing
        scopes, bands = BUCKET_SHAPE
        odds = LOWEST_ODDS + BAND_ODDS * (torch.arange(bands) + 0.5)
        self.priors = odds.sigmoid().repeat(scopes)
        self._kernels = kernels
        self._table = torch.zeros(_TABLE_ENTRIES[device.type], dtype=torch.int64, device=device)

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        state = context.requests
        tokens, buckets = self._kernels.continue_ngrams(
            self._table,
            state.tokens,
            req_indices,
            state.serials,
            state.lengths,
            limits,
            state.keys,
            state.settings,
            self.max_drafts,
        )
        parents = torch.arange(-1, self.max_drafts - 1, device=req_indices.device).expand_as(tokens)
        return Drafts(tokens, parents, buckets)

    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None:
        state, req_indices = context.requests, batch.metadata.req_indices
        ends = state.lengths[req_indices]
        new = ends - accepted.counts
        # The prompt is recorded whole with the first token, as cached prefixes pass in no batch.
        own_from = new.masked_fill(accepted.first, 0)
        self._kernels.record_ngrams(
            self._table, state.tokens, req_indices, state.serials, own_from, new, ends
        )
