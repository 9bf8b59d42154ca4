"""Feeds a head. An epoch runs the target once over each transcript, however many windows it has."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

from batchspec.core.transcript import Transcript
from batchspec.models.decoder import Decoder
from batchspec.training.student import Student
from batchspec.training.teacher import JointPass, TargetStates, TeacherBatch
from batchspec.training.windows import BatchLimits, batches_of, pools_of, windows_of

# The target's states are kept for this many batches' tokens, so that an update mixes transcripts.
POOL_BATCHES = 8
_CALIBRATION_BATCHES = 16


class Batches:
    def __init__(
        self,
        target: Decoder,
        student: Student,
        limits: BatchLimits,
        steps: int,
        joint_pass: JointPass = nullcontext,
    ) -> None:
        self.target_tokens = 0  # that the target has run so far
        self._target, self._student, self._limits, self._steps = target, student, limits, steps
        self._joint_pass = joint_pass

    def in_order(self, transcripts: Iterable[Transcript]) -> Iterator[TeacherBatch]:
        for pool in pools_of(transcripts, self._limits.tokens):
            yield from self._of_pool(pool, None, calibrating=False)

    def shuffled(self, transcripts: Sequence[Transcript]) -> Iterator[TeacherBatch]:
        """Epoch after epoch, each batch of similar lengths. The first pool calibrates the head."""
        rng, order, first = random.Random(0), list(transcripts), True
        while True:
            rng.shuffle(order)
            for pool in pools_of(order, POOL_BATCHES * self._limits.tokens):
                yield from self._of_pool(pool, rng, calibrating=first)
                first = False

    def _of_pool(
        self, pool: Sequence[Transcript], rng: random.Random | None, calibrating: bool
    ) -> Iterator[TeacherBatch]:
        student, limits = self._student, self._limits
        states = TargetStates(
            self._target, pool, limits, student.aux_layers, student.reads_kv, self._joint_pass
        )
        self.target_tokens += sum(len(transcript.tokens) for transcript in pool)
        windows = windows_of(pool, limits, student.window)
        if rng:
            rng.shuffle(windows)
            windows.sort(key=lambda window: window.anchors)
        batches = list(batches_of(windows, limits))
        if rng:
            rng.shuffle(batches)
        if calibrating:
            student.calibrate(states.batch(b, 1) for b in batches[:_CALIBRATION_BATCHES])
        for batch in batches:
            yield states.batch(batch, self._steps)
