"""One training of a head inside a job: its memory, and its slices of time."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.learning.corpus import Texts
from batchspec.learning.rule import DRAFTS, Outlook, Schedule
from batchspec.models.decoder import Decoder
from batchspec.training.batches import Batches
from batchspec.training.eagle3 import Eagle3Student
from batchspec.training.evaluate import Estimate, estimate
from batchspec.training.fit import Effort, Updater
from batchspec.training.memory import training_bytes
from batchspec.training.teacher import JointPass
from batchspec.training.trainer import batch_limits, finished_head
from batchspec.training.windows import draft_vocabulary, pools_of

log = logging.getLogger(__name__)

_SMALLEST_BATCH = 1024  # tokens
_HELD_OUT_BATCHES = 4  # Every check reads the same text, of this many batches' tokens.


class TrainingSession:
    """It takes no device memory until `start`, so it can be planned beside a full cache."""

    def __init__(
        self,
        target: Decoder,
        texts: Texts,
        seconds: float,
        room: float,
        joint_pass: JointPass = nullcontext,
    ) -> None:
        """It makes its batches smaller until it needs at most `room` bytes."""
        self._target, self._texts, self.schedule = target, texts, Schedule(seconds)
        self._joint_pass = joint_pass
        self._ids = torch.from_numpy(draft_vocabulary(texts.training, target.spec.vocab))
        longest = max(len(t.tokens) for t in (*texts.training, *texts.held_out))
        limits = batch_limits(target, "auto", "auto")
        while (needed := training_bytes(target, len(self._ids), limits, DRAFTS, longest)) > room:
            if limits.tokens <= _SMALLEST_BATCH:
                raise BatchspecError(
                    f"training needs {needed / 2**30:.1f} GiB, and the KV cache can spare "
                    f"{room / 2**30:.1f}"
                )
            limits = batch_limits(target, limits.tokens // 2, "auto")
        self.bytes, self._limits = needed, limits
        # Long rows are cut, so that a check reads several.
        cut = (
            replace(t, tokens=t.tokens[: t.prompt_tokens + limits.tokens // 2])
            for t in texts.held_out
        )
        self._held_out = next(pools_of(cut, _HELD_OUT_BATCHES * limits.tokens))

    def start(self) -> None:
        target, texts, device = self._target, self._texts, self._target.device
        with device:
            self._student = Eagle3Student(target, self._ids.to(device))
        self._batches = Batches(target, self._student, self._limits, DRAFTS, self._joint_pass)
        batches = self._batches.shuffled(texts.training)
        self._updater = Updater(self._student, target, batches, texts.temperature)

    def run(self, seconds: float, outlook: Outlook) -> None:
        """Trains for about this long, and for at least one update."""
        schedule = self.schedule
        until = schedule.spent + seconds
        while True:
            began = time.monotonic()
            self._updater.update(schedule.rate)
            # The host runs ahead of the device, which the slice's last update waits for.
            if last := schedule.spent + time.monotonic() - began >= until or schedule.ended:
                self._updater.mean_loss()
            schedule.spend(time.monotonic() - began)
            if last:
                break
        if schedule.check_due:
            began, histogram = time.monotonic(), self._estimate().histogram
            schedule.spend(time.monotonic() - began)
            log.info("drafter=learn: %s", schedule.check(outlook, histogram))
        # The engine captures graphs as it goes, and a capture cannot free what training has cached.
        torch.cuda.empty_cache()

    def head(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        work = {"rows": len(self._texts.training), "target_tokens": self._batches.target_tokens}
        effort = Effort(self.schedule.spent, self._updater.updates, self._updater.tokens)
        return finished_head(self._student, self._target, work, effort, self._estimate())

    def _estimate(self) -> Estimate:
        student, target = self._student, self._target
        batches = Batches(target, student, self._limits, DRAFTS, self._joint_pass)
        held_out = batches.in_order(self._held_out)
        return estimate(student, target, held_out, DRAFTS, self._texts.draws, float("inf"))
