"""What the engine would accept of a head's chains, replayed on held-out rows.

With a row's own noise, the head's draft and the target's sample at each position are the ones that
the engine would draw. So this is a count of the same events, not a model of them.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchspec.core.transcript import Transcript
from batchspec.device.transfer import upload
from batchspec.models.decoder import Decoder
from batchspec.training.student import Student
from batchspec.training.teacher import TeacherBatch

# This gives a transcript's noise key, and its temperature, top-k, top-p and min-p.
Draws = Callable[[Transcript], tuple[int, Sequence[float]]]


@dataclass(frozen=True)
class Estimate:
    rows: int
    histogram: tuple[int, ...]  # slot j: steps that kept j drafts


@torch.no_grad()
def estimate(
    student: Student,
    target: Decoder,
    batches: Iterable[TeacherBatch],
    steps: int,
    draws: Draws,
    seconds: float,
) -> Estimate:
    """Reads at least one batch, and starts none after `seconds`."""
    deadline, rows = time.monotonic() + seconds, set()
    kept: Counter[int] = Counter()
    for batch in batches:
        all_runs = _runs(student, target, batch, draws)
        for window, runs in zip(batch.windows, all_runs, strict=True):
            transcript, anchor = window.transcript, 0
            rows.add((transcript.row_index, transcript.sample_index))
            capped = transcript.capped and window.end == len(transcript.tokens)
            while (left := window.anchors - anchor) > capped:  # the limit leaves no room to draft
                accepted = min(runs[anchor], left - 1)  # a step's last token is the target's own
                kept[accepted] += 1
                anchor += accepted + 1
        if time.monotonic() >= deadline:
            break
    return Estimate(len(rows), tuple(kept[j] for j in range(steps + 1)))


def _runs(
    student: Student, target: Decoder, teacher: TeacherBatch, draws: Draws
) -> list[list[int]]:
    """For each anchor of each window, how many drafts in a row are right."""
    device, kernels = target.device, target.kernels
    keys, settings = zip(*(draws(window.transcript) for window in teacher.windows), strict=True)
    noise = (upload(keys, np.int64, device), upload(settings, np.float32, device))
    rows = torch.arange(len(keys), device=device)[:, None].expand_as(teacher.places)
    drawn = teacher.positions.gather(1, teacher.places) + 1
    logits = target.logits(teacher.states.flatten(0, 1))
    samples = kernels.sample(logits, rows.flatten().contiguous(), drawn.flatten(), *noise)
    samples = samples.view_as(drawn)
    # The head runs in the engine's dtype, since other rounding would flip some close draws.
    with torch.autocast(device.type, target.dtype, enabled=target.dtype != torch.float32):
        drafted = list(student.steps(teacher))
    right = []
    for step, logits in enumerate(drafted):
        owners, positions = (teacher.at(t, step).flatten().clone() for t in (rows, drawn))
        flat, ids = logits.flatten(0, 1), student.ids.int()
        drafts, _ = kernels.rank_drafts(flat, ids, owners, positions, *noise, 1)
        right.append(drafts.view(len(keys), -1) == teacher.at(samples, step))
    runs: list[list[int]] = torch.stack(right).cumprod(0).sum(0).tolist()
    return runs
