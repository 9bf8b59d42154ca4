"""The owner of the requests' device rows: admission, page tables, and accepted tokens."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from batchspec.device.transfer import upload
from batchspec.engine.limits import Limits
from batchspec.engine.schedule.scheduler import Plan, Seat
from batchspec.layers.batch import Accepted, RequestRows
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import Segments
from batchspec_kernels.attention.paging import pages_for


class RowStore:
    def __init__(self, limits: Limits, device: torch.device, kernels: Kernels) -> None:
        self.spare_row = limits.requests  # stands in for padding, and is never admitted to
        rows = limits.requests + 1
        columns = limits.length + limits.width + 1  # so that an index a few drafts too far is valid
        self._device, self._kernels = device, kernels
        self._scalars = torch.zeros(5, rows, dtype=torch.int64, device=device)
        lengths, cached, ends, keys, serials = self._scalars
        self.rows = RequestRows(
            tokens=torch.zeros(rows, columns, dtype=torch.int32, device=device),
            page_table=torch.zeros(rows, pages_for(columns), dtype=torch.int32, device=device),
            lengths=lengths,
            cached=cached,
            limits=ends,
            keys=keys,
            serials=serials,
            settings=torch.zeros(rows, 4, dtype=torch.float32, device=device),
        )

    def apply(self, plan: Plan) -> None:
        if plan.admitted:
            self._admit(plan.admitted)
        if plan.page_updates:
            row, index, page = upload(plan.page_updates, np.int64, self._device).T
            self.rows.page_table[row, index] = page.int()

    def commit(self, segments: Segments, accepted: Accepted) -> None:
        state = self.rows
        self._kernels.advance_rows(
            segments, accepted.tokens, accepted.counts, state.tokens, state.lengths, state.cached
        )

    def _admit(self, admitted: Sequence[tuple[Seat, int]]) -> None:
        seats = [seat for seat, _ in admitted]
        rows = upload([seat.row for seat in seats], np.int64, self._device)
        scalars = [(s.known, cached, s.limit, s.request.key, s.serial) for s, cached in admitted]
        self._scalars[:, rows] = upload(scalars, np.int64, self._device).T
        settings = [seat.request.settings for seat in seats]
        self.rows.settings[rows] = upload(settings, np.float32, self._device)
        stride = self.rows.tokens.stride(0)
        places = np.concatenate([seat.row * stride + np.arange(seat.known) for seat in seats])
        tokens = list(chain.from_iterable(s.request.prompt + s.request.output for s in seats))
        places_on_device = upload(places, np.int64, self._device)
        self.rows.tokens.view(-1)[places_on_device] = upload(tokens, np.int32, self._device)
