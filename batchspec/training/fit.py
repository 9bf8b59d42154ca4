"""The training loop. Its schedule follows the clock, so it ends annealed at any speed."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchspec.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.training.excerpts import Excerpt
from batchspec.training.lesson import Lesson, make_lesson
from batchspec.training.student import Student

log = logging.getLogger(__name__)

_RATE, _AT_HIDDEN = 3e-3, 512  # the peak learning rate of a head this wide; wider ones get less
_WEIGHT_DECAY = 0.05
_WARM_UP = 0.03  # of the time
_STEP_WEIGHT = 0.8  # a draft matters only if those before it were accepted
_LOG_SECONDS = 15


@dataclass(frozen=True)
class Effort:
    seconds: float
    updates: int
    tokens: int  # anchors trained on, repeats included


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def fit(
    student: Student,
    target: Decoder,
    batches: Iterator[Sequence[Excerpt]],
    steps: int,
    seconds: float,
) -> Effort:
    """Makes at least one update, and starts none after `seconds`."""
    start = logged = time.monotonic()
    optimizers = _optimizers(student, target.device)
    peak = _RATE * min(1, math.sqrt(_AT_HIDDEN / target.spec.hidden))
    head = target.weights.head.weight[student.ids]
    updates, tokens, losses = 0, 0, []
    for batch in batches:
        lesson = make_lesson(target, batch, student.taps, steps)
        if not updates:
            student.calibrate(lesson)
        loss = _loss(student, lesson, head)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        done = (time.monotonic() - start) / seconds
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = peak * max(0.01, min(done / _WARM_UP, 1 - done))
            optimizer.step()
        student.zero_grad()
        updates, tokens = updates + 1, tokens + sum(excerpt.anchors for excerpt in batch)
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
    return Effort(time.monotonic() - start, updates, tokens)


def _loss(student: Student, lesson: Lesson, head: Tensor) -> Tensor:
    """Cross-entropy against the target's distribution over the draft vocabulary."""
    labels = (lesson.states @ head.T).softmax(2, torch.float32) * lesson.labelled[:, :, None]
    with mixed_precision(head.device):
        logits = list(student.steps(lesson))
    total, weight = labels.new_zeros(()), labels.new_zeros(())
    for step, ours in enumerate(logits):
        theirs = lesson.at(labels, step).flatten(0, 1)
        total += _STEP_WEIGHT**step * cross_entropy(
            ours.flatten(0, 1).float(), theirs, reduction="sum"
        )
        weight += _STEP_WEIGHT**step * lesson.at(lesson.labelled, step).sum()
    return total / weight


def _optimizers(student: Student, device: torch.device) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices. It works in bfloat16, which most CPUs only emulate."""
    hidden = [
        p
        for p in student.parameters()
        if p.ndim == 2 and p is not student.lm_head.weight and device.type == "cuda"
    ]
    rest = [p for p in student.parameters() if not any(p is q for q in hidden)]
    adam = torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0, fused=True)
    if not hidden:
        return [adam]
    return [
        adam,
        torch.optim.Muon(hidden, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
    ]
