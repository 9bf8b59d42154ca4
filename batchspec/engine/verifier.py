"""Sample, then match: draw the target's token after every node, and keep the drafts that agree."""

import torch
from torch import Tensor

from batchspec.batch import Accepted, Batch, RequestRows
from batchspec.engine.target import TargetPass
from batchspec.models.products import MAX_ROWS
from batchspec_kernels import Kernels
from batchspec_kernels.layout import Nodes


class Verifier:
    def __init__(
        self, target: TargetPass, state: RequestRows, requests: int, width: int, kernels: Kernels
    ) -> None:
        self._target, self._state, self._kernels = target, state, kernels
        # Per request: tokens emitted, drafts verified, then the tokens. The host reads this.
        self.report = state.lengths.new_zeros(requests, width + 3)
        paths = torch.zeros_like(self.report[:, 2:], memory_format=torch.contiguous_format)
        counts = state.lengths.new_zeros(requests)
        self.accepted = Accepted(self.report[:, 2:], counts, paths, counts.bool())

    def run(self, batch: Batch, nodes: Nodes, decoding: Tensor, size: int) -> None:
        """Fill `accepted` and `report`. `size` is at least the number of nodes."""
        state, segments, kernels = self._state, batch.segments, self._kernels
        samples = []
        for start in range(0, size, MAX_ROWS):  # bounds the memory that logits take
            part = slice(start, min(start + MAX_ROWS, size))
            logits = self._target.logits(nodes.places[part])
            noise = (nodes.rows[part], nodes.positions[part], state.keys, state.settings)
            samples.append(kernels.sample(logits, *noise))
            del logits

        tokens, counts, paths = kernels.verify(
            *(torch.cat(samples), nodes.starts, nodes.counts, nodes.roots),
            *(batch.tokens, segments.ancestors, self.accepted.paths.shape[1] - 1),
        )
        drafts = segments.counts - segments.uncached
        torch.cat([counts[:, None], drafts[:, None], tokens], dim=1, out=self.report)
        self.accepted.counts.copy_(counts)
        self.accepted.paths.copy_(paths)
        self.accepted.first.copy_((counts > 0) & (decoding == 0))
