"""The training loop. Its schedule follows the clock, so it ends annealed at any speed."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from batchspec.core.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.training.loss import draft_loss
from batchspec.training.student import Student
from batchspec.training.teacher import run_teacher
from batchspec.training.windows import TrainingWindow

log = logging.getLogger(__name__)

_MATRIX_RATE, _HEAD_RATE, _NORM_RATE = 0.15, 0.02, 0.005
_WARM_UP = 30  # updates
_LOG_SECONDS = 15


@dataclass(frozen=True)
class Effort:
    seconds: float
    updates: int
    tokens: int  # anchors trained on, repeats included


def fit(
    student: Student,
    target: Decoder,
    batches: Iterator[Sequence[TrainingWindow]],
    steps: int,
    temperature: float,
    seconds: float,
) -> Effort:
    """Makes at least one update, and starts none after `seconds`."""
    start = logged = time.monotonic()
    optimizers = _optimizers(student, target.device)
    head = target.lm_head.weight[student.ids]
    updates, tokens, losses = 0, 0, []
    for batch in batches:
        teacher = run_teacher(target, batch, student.aux_layers, steps)
        if not updates:
            student.calibrate(teacher)
        with torch.autocast(target.device.type, torch.bfloat16, target.device.type == "cuda"):
            logits = list(student.steps(teacher))
        loss = draft_loss(logits, teacher, head, temperature, target.logit_softcap)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        done = (time.monotonic() - start) / seconds
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(1, (updates + 1) / _WARM_UP) * max(0.01, 1 - done)
            optimizer.step()
        student.zero_grad()
        updates, tokens = updates + 1, tokens + sum(window.anchors for window in batch)
        losses.append(loss.detach())

        now = time.monotonic()
        if (ended := now - start >= seconds) or now - logged >= _LOG_SECONDS:
            mean, losses, logged = float(torch.stack(losses).mean()), [], now
            if not math.isfinite(mean):
                raise BatchspecError("the training loss overflowed; try a wider model.dtype")
            log.info(
                "%.0f of %.0f s: %s tokens, loss %.3f", now - start, seconds, f"{tokens:,}", mean
            )
        if ended:
            break
    if updates < _WARM_UP:
        log.warning("%d updates are too few to learn from; raise train.minutes", updates)
    return Effort(time.monotonic() - start, updates, tokens)


def _optimizers(student: Student, device: torch.device) -> list[torch.optim.Optimizer]:
    """Each group has its `peak` learning rate, which follows the size of its weights."""
    head = student.lm_head.weight
    matrices = [p for p in student.parameters() if p.ndim == 2 and p is not head]
    rate = _MATRIX_RATE / math.sqrt(max(student.spec.hidden, 256))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in student.parameters() if p.ndim == 1], "peak": _NORM_RATE},
        {"params": [head], "peak": _HEAD_RATE * float(head.detach().std())},
    ]
    adam = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0, fused=True)
    if device.type == "cpu":  # Muon learns faster, but works in bfloat16, which CPUs emulate
        return [adam([*groups, {"params": matrices, "peak": rate / 3}])]
    muon = partial(torch.optim.Muon, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    return [adam(groups), muon([{"params": matrices, "peak": rate}])]
