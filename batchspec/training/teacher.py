"""The frozen target's pass over whole transcripts: a head's inputs, and its labels.

An anchor is a position at which the engine could start to draft: its token is the root. Step s
from anchor n reads the true token n + s, and should predict what the target does there.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from batchspec.core.transcript import Transcript
from batchspec.device.transfer import upload
from batchspec.models.decoder import Decoder
from batchspec.models.protocol import AuxHiddenStates, forward, scratch_batch
from batchspec.training.windows import BatchLimits, TrainingWindow, batches_of
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV, pages_for

# Under tensor parallelism, all ranks must run each forward pass. This context manager takes the
# lengths of the pass's texts, and has the other ranks run it too.
JointPass = Callable[[Sequence[int]], AbstractContextManager[object]]


@dataclass(frozen=True)
class TeacherBatch:
    """A row holds a window from its `start` on.

    Padding repeats a window's last token, so every value is finite and every index valid.
    """

    windows: Sequence[TrainingWindow]
    steps: int
    tokens: Tensor  # [rows, length]
    positions: Tensor  # [rows, length] in the transcript
    aux_states: Tensor  # [rows, length, aux layers * hidden]
    keys_and_values: Tensor  # [rows, length, 2, kv_heads or 0, head_dim] of the last attention
    places: Tensor  # [rows, anchors + steps - 1] indices into a row, from the first anchor on
    states: Tensor  # [rows, anchors + steps - 1, hidden] the target's final states there
    labelled: Tensor  # [rows, anchors + steps - 1] bool: the window has a next token

    @property
    def roots(self) -> Tensor:
        """[rows, anchors] indices of the EAGLE head's tokens that read the anchors' tokens."""
        return self.at(self.places, 0) - 1

    def at(self, per_place: Tensor, step: int) -> Tensor:
        """Returns the part [rows, anchors, ...] of a tensor like `places` that a step sees."""
        return per_place[:, step : per_place.shape[1] - (self.steps - 1 - step)]


class TargetStates:
    """What the target computes for some transcripts. All their windows are cut from one pass."""

    def __init__(
        self,
        target: Decoder,
        transcripts: Sequence[Transcript],
        limits: BatchLimits,
        aux_layers: tuple[int, ...],
        with_kv: bool,
        joint_pass: JointPass,
    ) -> None:
        # Neighbours share a pass, whose scratch cache gives each the pages of the longest.
        ordered = sorted(transcripts, key=lambda transcript: len(transcript.tokens))
        starts = [0, *accumulate(len(transcript.tokens) for transcript in ordered)]
        self._starts = dict(zip(map(id, ordered), starts, strict=False))
        self._tokens = upload(np.concatenate([t.tokens for t in ordered]), np.int64, target.device)
        hidden, last = target.spec.hidden, target.attention[-1]

        def empty(*shape: int) -> Tensor:
            return self._tokens.new_empty(starts[-1], *shape, dtype=target.dtype)

        self._aux, self._states = empty(len(aux_layers), hidden), empty(hidden)
        self._kv = empty(2, last.kv_heads * with_kv, last.head_dim)
        whole = (TrainingWindow(t, 0, len(t.tokens) - 1, len(t.tokens)) for t in ordered)
        for texts in batches_of(whole, limits):
            with joint_pass([text.end for text in texts]):
                self._run(target, texts, aux_layers)

    @torch.inference_mode()  # Inside a job, the target's kernels keep buffers made in this mode.
    def _run(
        self, target: Decoder, texts: Sequence[TrainingWindow], aux_layers: tuple[int, ...]
    ) -> None:
        first, lengths = self._starts[id(texts[0].transcript)], [text.end for text in texts]
        own = slice(first, first + sum(lengths))
        batch, cache = scratch_batch(target, self._tokens[own].clone(), lengths)
        aux = AuxHiddenStates(aux_layers, self._aux[own])
        self._states[own] = forward(target, batch, cache, aux)
        if self._kv.numel():
            kv = [layer for layer in cache if isinstance(layer, PagedKV)][-1]
            page, offset = kv.locate(batch.req_indices, batch.positions)
            self._kv[own] = kv.data[:, page, :, offset]

    def batch(self, windows: Sequence[TrainingWindow], steps: int) -> TeacherBatch:
        device = self._tokens.device
        bounds = [(self._starts[id(w.transcript)], w.start, w.first, w.end - 1) for w in windows]
        origin, start, first, last = upload(bounds, np.int64, device).T[:, :, None]
        length = pages_for(max(window.tokens for window in windows)) * PAGE_SIZE
        anchors = pages_for(max(window.anchors for window in windows)) * PAGE_SIZE
        positions = (start + torch.arange(length, device=device)).minimum(last)
        anchored = (first + torch.arange(anchors + steps - 1, device=device)).minimum(last)
        flat = origin + positions
        return TeacherBatch(
            windows=windows,
            steps=steps,
            tokens=self._tokens[flat],
            positions=positions,
            aux_states=self._aux[flat].flatten(2),
            keys_and_values=self._kv[flat],
            places=anchored - start,
            states=self._states[origin + anchored],
            labelled=anchored < last,
        )
