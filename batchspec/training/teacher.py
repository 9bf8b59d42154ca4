"""The frozen target's pass over a batch of excerpts: a head's inputs, and its labels.

An anchor is a position at which the engine could start to draft: its token is the root. Step s
from anchor n reads the true token n + s, and should predict what the target does there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchspec.device.transfer import upload
from batchspec.layers.batch import Batch
from batchspec.models.decoder import AuxHiddenStates, Decoder
from batchspec.training.windows import TrainingWindow
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for, slots_of


@dataclass(frozen=True)
class TeacherBatch:
    """Padding repeats an excerpt's last token, so every value is finite and every index valid."""

    steps: int
    tokens: Tensor  # [rows, length]
    taps: Tensor  # [rows, length, taps * hidden]
    keys_and_values: Tensor  # [rows, length, 2, kv_heads, head_dim] of the target's last layer
    positions: Tensor  # [rows, anchors + steps - 1] from the first anchor on
    states: Tensor  # [rows, anchors + steps - 1, hidden] the target's final states there
    labelled: Tensor  # [rows, anchors + steps - 1] bool: the excerpt has a next token

    def at(self, per_position: Tensor, step: int) -> Tensor:
        """[rows, anchors, ...]: the part of a tensor like `positions` that a step sees."""
        return per_position[:, step : per_position.shape[1] - (self.steps - 1 - step)]


@torch.no_grad()
def run_teacher(
    target: Decoder, windows: Sequence[TrainingWindow], taps: tuple[int, ...], steps: int
) -> TeacherBatch:
    device, spec, count = target.device, target.spec, len(windows)
    flat = np.concatenate([window.transcript.tokens[: window.end] for window in windows])
    tokens = upload(flat, np.int64, device)
    firsts, ends = upload([[e.first for e in windows], [e.end for e in windows]], np.int64, device)
    pages = pages_for(max(window.end for window in windows))
    batch = Batch.of_texts(tokens, ends, pages)
    rows, starts, table = (
        batch.metadata.req_indices,
        batch.metadata.query_starts,
        batch.metadata.page_table,
    )

    # No later pass reads the KV, so all layers share one layer's memory. The last one's remains.
    shape = spec.cache_shape(count * pages)
    kv = torch.empty(shape[1:], dtype=spec.cache_dtype(target.dtype), device=device)
    tapped = AuxHiddenStates(
        taps, kv.new_empty(len(tokens), len(taps), spec.hidden, dtype=target.dtype)
    )
    states = target.forward(batch, kv.expand(shape), tapped)

    last = ends[:, None] - 1
    padded = torch.arange(pages * PAGE_SIZE, device=device).minimum(last)
    anchors = pages_for(max(window.anchors for window in windows)) * PAGE_SIZE
    positions = (firsts[:, None] + torch.arange(anchors + steps - 1, device=device)).minimum(last)
    places, slots = starts[:, None] + padded, slots_of(table, rows[:, None], padded)
    return TeacherBatch(
        steps=steps,
        tokens=tokens[places],
        taps=tapped.states[places].flatten(2),
        keys_and_values=kv[:, slots // PAGE_SIZE, :, slots % PAGE_SIZE].to(target.dtype),
        positions=positions,
        states=states[starts[:, None] + positions],
        labelled=positions < last,
    )
