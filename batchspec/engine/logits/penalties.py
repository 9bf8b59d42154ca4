"""The logits processor for penalties and biases. It owns their tables on the device."""

import numpy as np
import torch
from torch import Tensor

from batchspec.device.transfer import upload
from batchspec.drafters.step import RequestStates
from batchspec.engine.schedule.step import Plan, RunningRequest
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.batch import Nodes
from batchspec_kernels.sampling.penalties import MAX_LOGIT_BIASES, Histories, PenaltyTables

_NODES = 512  # Only this many are penalized at once, which bounds their float32 logits.


class PenaltyProcessor:
    def __init__(self, state: RequestStates, kernels: Kernels) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(len(state.lengths), *shape, dtype=dtype, device=self._device)

        self._state, self._kernels, self._device = state, kernels, state.lengths.device
        self._penalties = PenaltyTables(
            active=zeros(torch.int32),
            rates=zeros(torch.float32, 3),
            sizes=zeros(torch.int32, 3),
            ids=zeros(torch.int32, MAX_LOGIT_BIASES),
            biases=zeros(torch.float32, 2, MAX_LOGIT_BIASES),
        )

    def load(self, plan: Plan) -> None:
        if admitted := [running for running, _ in plan.admitted if running.request.penalties]:
            self._admit(admitted)
        active = np.zeros(len(self._penalties.active), np.int32)
        active[[running.req_index for running in plan.scheduled if running.request.penalties]] = 1
        self._penalties.active.copy_(upload(active, np.int32, self._device))

    def sample(self, logits: Tensor, batch: Batch, nodes: Nodes, part: slice) -> Tensor:
        """Returns the tokens for this part of the nodes.

        A request without penalties is drawn from the logits as they are, as in any other step.
        Each draw is greedy for the other's rows, which costs next to nothing.
        """
        state, sample, active = self._state, self._kernels.sample, self._penalties.active != 0
        histories = Histories(state.tokens, state.lengths, batch.tokens, batch.metadata.ancestors)
        req_indices, places, positions = (
            nodes.req_indices[part],
            nodes.batch_indices[part],
            nodes.positions[part],
        )
        plain = sample(
            logits, req_indices, positions, state.keys, state.settings * ~active[:, None]
        )
        settings, drawn = state.settings * active[:, None], []
        for start in range(0, len(logits), _NODES):
            few = slice(start, start + _NODES)
            penalized = self._kernels.penalize(
                logits[few],
                req_indices[few],
                places[few],
                positions[few],
                histories,
                self._penalties,
            )
            drawn.append(sample(penalized, req_indices[few], positions[few], state.keys, settings))
            del penalized
        return torch.cat(drawn).where(active[req_indices], plain)

    def _admit(self, scheduled: list[RunningRequest]) -> None:
        rates, sizes, entries = [], [], []
        for request in (running.request for running in scheduled):
            given = request.penalties
            assert given is not None
            held = request.stop_ids if given.min_tokens else frozenset()
            late = dict.fromkeys(held, 0.0) | dict(given.biases)
            early = late | dict.fromkeys(held, -np.inf)
            entries.append((list(late), [list(early.values()), list(late.values())]))
            rates.append((given.repetition, given.presence, given.frequency))
            sizes.append((len(request.prompt), len(request.prompt) + given.min_tokens, len(late)))
        width = max(count for _, _, count in sizes)
        ids, biases = np.zeros((len(scheduled), width)), np.zeros((len(scheduled), 2, width))
        for index, (tokens, values) in enumerate(entries):
            ids[index, : len(tokens)], biases[index, :, : len(tokens)] = tokens, values
        table, device = self._penalties, self._device
        req_indices = upload([running.req_index for running in scheduled], np.int64, device)
        table.rates[req_indices] = upload(rates, np.float32, device)
        table.sizes[req_indices] = upload(sizes, np.int32, device)
        if width:
            table.ids[req_indices, :width] = upload(ids, np.int32, device)
            table.biases[req_indices, :, :width] = upload(biases, np.float32, device)
