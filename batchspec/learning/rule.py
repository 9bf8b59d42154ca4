"""Decides whether a head is worth training, for how long, and whether it is worth keeping.

It reads no clock, device or file, so whole jobs can be simulated against it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from batchspec.core.completion import acceptance_length
from batchspec.learning.workload import Workload

DRAFTS = 4  # A head is trained and measured on chains of this length.
# A head is expected to have each draft accepted with this probability: 2.7 tokens a step.
_EXPECTED_ACCEPTANCE = 0.68
_EXPECTED = [_EXPECTED_ACCEPTANCE**j * (1 - _EXPECTED_ACCEPTANCE) for j in range(DRAFTS)]
_EXPECTED.append(_EXPECTED_ACCEPTANCE**DRAFTS)
_LEAST_SAVING = 0.05  # A smaller share of the time is within the error of the estimate.
# Training on a token takes the target's pass, and this many times that arithmetic for the head,
# which runs on one GPU however many share the target.
_HEAD_COST = 2
_EPOCHS = 2  # Waiting for more text costs less than training on the same text again.
_CHECKS = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # Acceptance is measured at these shares of the budget.
_LEAST_RISE = 1.01
_COOL_DOWN = 0.15  # of the time spent. An early stop takes this long to anneal the learning rate.
_LEAST_USE = 0.25  # of the roots. The draft budget's probes alone reach up to an eighth.


@dataclass(frozen=True)
class Outlook:
    """What a task knows between two steps."""

    workload: Workload
    tokens_left: float  # that it expects to generate
    tokens_written: int  # that it has generated, and can train on
    tokens_cached: int  # that a new KV cache would have to prefill again

    @property
    def seconds_left(self) -> float:
        return self.tokens_left / self.workload.rate


@dataclass(frozen=True)
class Decision:
    act: bool
    cause: str  # It stays the same while only the figures change, so that it is logged once.
    figures: str
    seconds: float = 0.0  # the budget for training

    def __str__(self) -> str:
        return f"{self.cause}: {self.figures}"


@dataclass(frozen=True)
class Rule:
    # Training and switching may take this share of the expected saving, which leaves room for a
    # head that is worse than expected.
    stake: float = 1 / 3
    # Less training than either of these gives no useful head.
    least_seconds: float = 60.0
    least_tokens: int = 500_000
    usual_seconds: float = 240.0
    long_share: float = 0.02  # A long job trains for this share of its saving, if that is more.
    most_seconds: float = 1800.0
    rebuild_seconds: float = 10.0  # to capture graphs and time them for a new cache

    def train(self, outlook: Outlook) -> Decision:
        work = outlook.workload
        share = work.saving(_EXPECTED)
        if share < _LEAST_SAVING:
            return Decision(
                False,
                "not training, since a head would save too little in these steps",
                f"{max(share, 0):.0%} of their time, where lookup gives {work.acceptance:.2f} "
                "tokens a step",
            )
        saving = share * outlook.seconds_left
        switching = 2 * self._switch_seconds(outlook)  # to make room, and to take the head
        wanted = min(max(self.usual_seconds, self.long_share * saving), self.most_seconds)
        token_seconds = (1 + _HEAD_COST * work.costs.gpus) * work.costs.token_seconds
        least = max(self.least_seconds, self.least_tokens * token_seconds)
        seconds = min(max(wanted, least), self.stake * saving - switching)
        figures = f"a head should save {saving:,.0f} s of the {outlook.seconds_left:,.0f} s left"
        if seconds < least:
            cost = f"and costs at least {least + switching:,.0f} s"
            return Decision(False, "not training, since too little is left", f"{figures}, {cost}")
        needed = seconds / token_seconds / _EPOCHS
        if outlook.tokens_written < needed:
            text = f"and needs {needed:,.0f} tokens, of which {outlook.tokens_written:,} exist"
            return Decision(False, "waiting for more text to train on", f"{figures}, {text}")
        cost = f"for up to {seconds:,.0f} s of training and {switching:,.0f} s of switching"
        return Decision(True, "training a head", f"{figures}, {cost}", seconds)

    def switch(self, outlook: Outlook, histogram: Sequence[int], rebuilding: bool) -> Decision:
        """Judges a trained head. With `rebuilding`, the cache is made anew either way."""
        saving = outlook.workload.saving(histogram) * outlook.seconds_left
        cost = 0.0 if rebuilding else self._switch_seconds(outlook)
        figures = (
            f"it gives {_tokens_per_step(histogram):.2f} tokens a step against lookup's "
            f"{outlook.workload.acceptance:.2f}, which should save {max(saving, 0):,.0f} s of the "
            f"{outlook.seconds_left:,.0f} s left"
        )
        if saving > cost:
            return Decision(True, "switching to the head", figures)
        return Decision(False, "staying on lookup, since the head would not pay", figures)

    def drop(self, outlook: Outlook, idle_seconds: float) -> Decision:
        """Judges the head in use, which has been idle for this long.

        An idle head may pay again, as when contexts grow. So it goes only once its upkeep has
        cost as much as a switch, which at most doubles the loss.
        """
        work = outlook.workload
        figures = f"it drafts in {work.head_share:.0%} of the steps"
        if not is_idle(work):
            figures += f", at {work.acceptance:.2f} tokens a step"
            return Decision(False, "keeping the head", figures)
        upkeep = work.costs.upkeep * outlook.seconds_left
        figures += f", and its upkeep would take another {upkeep:,.0f} s"
        if min(upkeep, work.costs.upkeep * idle_seconds) <= self._switch_seconds(outlook):
            return Decision(False, "keeping an idle head, since dropping it costs more", figures)
        return Decision(True, "dropping the head, which does not pay", figures)

    def _switch_seconds(self, outlook: Outlook) -> float:
        return self.rebuild_seconds + outlook.tokens_cached * outlook.workload.costs.token_seconds


class Schedule:
    """The course of one training. The learning rate falls in a line to zero at its end."""

    def __init__(self, seconds: float) -> None:
        self.spent, self.rate, self._end = 0.0, 1.0, seconds
        self._checks = [share * seconds for share in _CHECKS]
        self._last: tuple[float, Sequence[int]] | None = None  # the time and result of a check

    @property
    def ended(self) -> bool:
        return self.spent >= self._end

    @property
    def check_due(self) -> bool:
        return bool(self._checks) and self._checks[0] <= self.spent < self._end

    def spend(self, seconds: float) -> None:
        if not self.ended:
            self.rate *= max(0.0, 1 - seconds / (self._end - self.spent))
        self.spent += seconds

    def check(self, outlook: Outlook, histogram: Sequence[int]) -> Decision:
        """Stops, after a short cool-down, unless the training since the last check has paid."""
        last, self._last = self._last, (self.spent, histogram)
        self._checks = [at for at in self._checks if at > self.spent]
        length = _tokens_per_step(histogram)
        figures = f"{length:.2f} tokens a step on held-out text after {self.spent:,.0f} s"
        if last is None:
            return Decision(False, "training on", figures)
        saving, cost = outlook.workload.saving, self.spent - last[0]
        gain = (saving(histogram) - saving(last[1])) * outlook.seconds_left
        figures += f"; the last {cost:,.0f} s should save {max(gain, 0):,.0f} s"
        if length < _LEAST_RISE * _tokens_per_step(last[1]):
            cause = "ending the training, since acceptance has stopped rising"
        elif gain < cost:
            cause = "ending the training, since more of it would not pay"
        else:
            return Decision(False, "training on", figures)
        self._checks, self._end = [], min(self._end, (1 + _COOL_DOWN) * self.spent)
        return Decision(True, cause, figures)


def is_idle(work: Workload) -> bool:
    """The draft budget measures what the head gives, and seldom chooses one that does not pay."""
    return work.head_share < _LEAST_USE


def _tokens_per_step(histogram: Sequence[int]) -> float:
    return acceptance_length(histogram) or 1.0
