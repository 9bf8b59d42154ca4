"""The owner of the running requests' tokens, lengths and settings on the device."""

import numpy as np
import torch

from batchspec.device.transfer import upload
from batchspec.drafters.step import Accepted, RequestStates
from batchspec.engine.limits import Limits
from batchspec.engine.schedule.step import Admissions
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata


class RequestStore:
    def __init__(self, limits: Limits, device: torch.device, kernels: Kernels) -> None:
        self.padding_index = (
            limits.requests
        )  # Padding points here, and no request is admitted here.
        size = limits.requests + 1
        columns = limits.length + limits.max_drafts + 1  # An index a few drafts too far is valid.
        self._device, self._kernels = device, kernels
        self._scalars = torch.zeros(5, size, dtype=torch.int64, device=device)
        lengths, cached, ends, keys, serials = self._scalars
        self.states = RequestStates(
            tokens=torch.zeros(size, columns, dtype=torch.int32, device=device),
            lengths=lengths,
            cached=cached,
            limits=ends,
            keys=keys,
            serials=serials,
            settings=torch.zeros(size, 4, dtype=torch.float32, device=device),
        )

    def admit(self, new: Admissions) -> None:
        device, tokens = self._device, self.states.tokens
        req_indices = upload(new.req_indices, np.int64, device)
        self._scalars[:, req_indices] = upload(new.scalars, np.int64, device).T
        self.states.settings[req_indices] = upload(new.settings, np.float32, device)
        spans = zip(new.req_indices * tokens.stride(0), new.scalars[:, 0], strict=True)
        places = np.concatenate([np.arange(start, start + length) for start, length in spans])
        tokens.view(-1)[upload(places, np.int64, device)] = upload(new.tokens, np.int32, device)

    def commit(self, metadata: AttentionMetadata, accepted: Accepted) -> None:
        state = self.states
        self._kernels.advance_requests(
            metadata, accepted.tokens, accepted.counts, state.tokens, state.lengths, state.cached
        )
