"""The training loop. Its schedule follows the clock, so it ends annealed at any speed."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from batchspec.core.errors import BatchspecError
from batchspec.models.decoder import Decoder
from batchspec.training.loss import draft_loss
from batchspec.training.student import Student
from batchspec.training.teacher import TeacherBatch

log = logging.getLogger(__name__)

_MATRIX_RATE, _HEAD_RATE, _NORM_RATE = 0.15, 0.02, 0.005
# A wider head has a costlier optimizer step, and on a GPU smaller batches, so its update
# accumulates the gradients of several batches.
_WIDTH_FOR_ONE_BATCH = 2048
_WARM_UP = 30  # updates
_LOG_SECONDS = 15


@dataclass(frozen=True)
class Effort:
    seconds: float
    updates: int
    tokens: int  # anchors trained on, repeats included


class Updater:
    """Owns the optimizers, and makes one update at a time."""

    def __init__(
        self,
        student: Student,
        target: Decoder,
        batches: Iterator[TeacherBatch],
        temperature: float,
    ) -> None:
        self.updates = self.tokens = 0
        self._student, self._target = student, target
        self._batches, self._temperature = batches, temperature
        self._optimizers = _optimizers(student, target.device)
        self._head = target.lm_head.weight[student.ids]
        self._losses: list[torch.Tensor] = []

    def update(self, rate: float) -> None:
        """`rate` is the share of the peak learning rates. It does not wait for the device."""
        count = -(-self._target.spec.hidden // _WIDTH_FOR_ONE_BATCH)
        for teacher in islice(self._batches, count):
            self._add_gradient(teacher, 1 / count)
        torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1.0)
        self.updates += 1
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(1, self.updates / _WARM_UP) * max(0.01, rate)
            optimizer.step()
        self._student.zero_grad()

    def _add_gradient(self, teacher: TeacherBatch, weight: float) -> None:
        target = self._target
        with torch.autocast(target.device.type, torch.bfloat16, target.device.type == "cuda"):
            logits = list(self._student.steps(teacher))
        loss = draft_loss(logits, teacher, self._head, self._temperature, target.logit_softcap)
        (weight * loss).backward()
        self.tokens += sum(window.anchors for window in teacher.windows)
        self._losses.append(loss.detach())

    def mean_loss(self) -> float:
        """Returns the mean since the last call, for which it waits for the device."""
        mean, self._losses = float(torch.stack(self._losses).mean()), []
        if not math.isfinite(mean):
            raise BatchspecError("the training loss overflowed; try a wider model.dtype")
        return mean


def fit(updater: Updater, seconds: float) -> Effort:
    """Makes at least one update, and starts none after `seconds`."""
    start = logged = time.monotonic()
    ended = False
    while not ended:
        updater.update(1 - (time.monotonic() - start) / seconds)
        now = time.monotonic()
        if (ended := now - start >= seconds) or now - logged >= _LOG_SECONDS:
            tokens, loss, logged = f"{updater.tokens:,}", updater.mean_loss(), now
            log.info("%.0f of %.0f s: %s tokens, loss %.3f", now - start, seconds, tokens, loss)
    if updater.updates < _WARM_UP:
        log.warning("%d updates are too few to learn from; raise train.minutes", updater.updates)
    return Effort(time.monotonic() - start, updater.updates, updater.tokens)


def _optimizers(student: Student, device: torch.device) -> list[torch.optim.Optimizer]:
    """Each group has its `peak` learning rate, which follows the size of its weights."""
    head = student.lm_head.weight

    def matrices(peak: float) -> list[dict[str, Any]]:
        return [
            {"params": [p], "peak": peak * student.lr_multiplier(name)}
            for name, p in student.named_parameters()
            if p.ndim == 2 and p is not head
        ]

    rate = _MATRIX_RATE / math.sqrt(max(student.spec.hidden, 256))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in student.parameters() if p.ndim == 1], "peak": _NORM_RATE},
        {"params": [head], "peak": _HEAD_RATE * float(head.detach().std())},
    ]
    adam = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0, fused=True)
    if device.type == "cpu":  # Muon learns faster, but works in bfloat16, which CPUs emulate
        return [adam([*groups, *matrices(rate / 3)])]
    muon = partial(torch.optim.Muon, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    return [adam(groups), muon(matrices(rate))]
