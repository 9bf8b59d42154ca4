"""The owner of the requests' device rows: admission, page tables, and accepted tokens."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from batchspec.device.transfer import upload
from batchspec.engine.limits import Limits
from batchspec.engine.schedule.scheduler import Plan, RunningRequest
from batchspec.layers.batch import Accepted, RequestStates
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import pages_for


class RequestStore:
    def __init__(self, limits: Limits, device: torch.device, kernels: Kernels) -> None:
        self.padding_index = limits.requests  # stands in for padding, and is never admitted to
        req_indices = limits.requests + 1
        columns = (
            limits.length + limits.max_drafts + 1
        )  # so that an index a few drafts too far is valid
        self._device, self._kernels = device, kernels
        self._scalars = torch.zeros(5, req_indices, dtype=torch.int64, device=device)
        lengths, cached, ends, keys, serials = self._scalars
        self.states = RequestStates(
            tokens=torch.zeros(req_indices, columns, dtype=torch.int32, device=device),
            page_table=torch.zeros(
                req_indices, pages_for(columns), dtype=torch.int32, device=device
            ),
            lengths=lengths,
            cached=cached,
            limits=ends,
            keys=keys,
            serials=serials,
            settings=torch.zeros(req_indices, 4, dtype=torch.float32, device=device),
        )

    def apply(self, plan: Plan) -> None:
        if plan.admitted:
            self._admit(plan.admitted)
        if plan.page_updates:
            req_index, index, page = upload(plan.page_updates, np.int64, self._device).T
            self.states.page_table[req_index, index] = page.int()

    def commit(self, metadata: AttentionMetadata, accepted: Accepted) -> None:
        state = self.states
        self._kernels.advance_requests(
            metadata, accepted.tokens, accepted.counts, state.tokens, state.lengths, state.cached
        )

    def _admit(self, admitted: Sequence[tuple[RunningRequest, int]]) -> None:
        scheduled = [running for running, _ in admitted]
        req_indices = upload([running.req_index for running in scheduled], np.int64, self._device)
        scalars = [(s.known, cached, s.limit, s.request.key, s.serial) for s, cached in admitted]
        self._scalars[:, req_indices] = upload(scalars, np.int64, self._device).T
        settings = [running.request.settings for running in scheduled]
        self.states.settings[req_indices] = upload(settings, np.float32, self._device)
        stride = self.states.tokens.stride(0)
        places = np.concatenate(
            [running.req_index * stride + np.arange(running.known) for running in scheduled]
        )
        tokens = list(chain.from_iterable(s.request.prompt + s.request.output for s in scheduled))
        places_on_device = upload(places, np.int64, self._device)
        self.states.tokens.view(-1)[places_on_device] = upload(tokens, np.int32, self._device)
