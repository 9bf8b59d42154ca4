"""The frozen target's pass over a batch of windows: a head's inputs, and its labels.

An anchor is a position at which the engine could start to draft: its token is the root. Step s
from anchor n reads the true token n + s, and should predict what the target does there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.store import scratch_cache
from batchspec.device.transfer import upload
from batchspec.layers.batch import Batch
from batchspec.models.decoder import Decoder
from batchspec.models.protocol import AuxHiddenStates, forward
from batchspec.training.windows import TrainingWindow
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV, pages_for


@dataclass(frozen=True)
class TeacherBatch:
    """Padding repeats a window's last token, so every value is finite and every index valid."""

    steps: int
    tokens: Tensor  # [rows, length]
    aux_states: Tensor  # [rows, length, aux layers * hidden]
    keys_and_values: Tensor  # [rows, length, 2, kv_heads, head_dim] of the last attention layer
    positions: Tensor  # [rows, anchors + steps - 1] from the first anchor on
    states: Tensor  # [rows, anchors + steps - 1, hidden] the target's final states there
    labelled: Tensor  # [rows, anchors + steps - 1] bool: the window has a next token

    def at(self, per_position: Tensor, step: int) -> Tensor:
        """Returns the part [rows, anchors, ...] of a tensor like `positions` that a step sees."""
        return per_position[:, step : per_position.shape[1] - (self.steps - 1 - step)]


@torch.no_grad()
def run_teacher(
    target: Decoder, windows: Sequence[TrainingWindow], aux_layers: tuple[int, ...], steps: int
) -> TeacherBatch:
    device, spec, count = target.device, target.spec, len(windows)
    flat = np.concatenate([window.transcript.tokens[: window.end] for window in windows])
    tokens = upload(flat, np.int64, device)
    firsts, ends = upload([[e.first for e in windows], [e.end for e in windows]], np.int64, device)
    pages = pages_for(max(window.end for window in windows))
    batch = Batch.of_texts(tokens, ends)
    rows, starts = batch.metadata.req_indices, batch.metadata.query_starts
    cache = scratch_cache(target.states, count, pages, device, one_pass=True)
    aux_states = tokens.new_empty(len(tokens), len(aux_layers), spec.hidden, dtype=target.dtype)
    states = forward(target, batch, cache, AuxHiddenStates(aux_layers, aux_states))
    kv = [layer for layer in cache if isinstance(layer, PagedKV)][-1]

    last = ends[:, None] - 1
    padded = torch.arange(pages * PAGE_SIZE, device=device).minimum(last)
    anchors = pages_for(max(window.anchors for window in windows)) * PAGE_SIZE
    positions = (firsts[:, None] + torch.arange(anchors + steps - 1, device=device)).minimum(last)
    places, (page, offset) = starts[:, None] + padded, kv.locate(rows[:, None], padded)
    return TeacherBatch(
        steps=steps,
        tokens=tokens[places],
        aux_states=aux_states[places].flatten(2),
        keys_and_values=kv.data[:, page, :, offset].to(target.dtype),
        positions=positions,
        states=states[starts[:, None] + positions],
        labelled=positions < last,
    )
