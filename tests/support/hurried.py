"""Makes `drafter=learn` train in a job of a few seconds, the same way at any machine speed."""

import os
import signal
from itertools import count
from types import SimpleNamespace

from batchspec.learning import learner, session
from batchspec.learning.rule import Decision, Rule
from batchspec.training.windows import BatchLimits


def hurry(patch=setattr, updates=4, after_tokens=200):
    """A step takes a second, and so does an update. The rule's figures are tested on their own."""

    def train(rule, outlook):
        return Decision(outlook.tokens_written >= after_tokens, "a test decides", "", updates)

    steps, record = [0], learner.Learner._record

    def timed(self, *arguments):
        steps[0] += 1
        record(self, *arguments)

    clock = count(0, 0.5)  # It is read twice more before an update ends.
    patch(learner.Learner, "_record", timed)
    patch(learner, "time", SimpleNamespace(monotonic=lambda: steps[0]))
    patch(learner, "_REVIEW_SECONDS", 4)
    patch(learner, "_SLICE_SECONDS", 8)
    patch(session, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    patch(Rule, "train", train)
    patch(Rule, "switch", lambda *_, **__: Decision(True, "a test switches", ""))
    patch(session.Schedule, "check_due", property(lambda self: 8 < self.spent < 12))
    patch(session, "batch_limits", lambda *_: BatchLimits(rows=8, anchors=128, tokens=512))


def killed_in_training():
    hurry(updates=40)
    run = session.TrainingSession.run

    def dying(self, *arguments):
        if self.schedule.spent > 8:
            os.kill(os.getpid(), signal.SIGKILL)
        run(self, *arguments)

    session.TrainingSession.run = dying
