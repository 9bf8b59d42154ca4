"""Records tokens generated over time, in a bounded size however long the time is."""

from typing import Any

_MOST_BINS = 64
_FIRST_SECONDS = 2**-4


class Timeline:
    """Equal time bins from `started`, which double in width whenever there would be too many."""

    def __init__(self, started: float, in_training: bool = False) -> None:
        self.started = started
        self.in_training = in_training  # A head was being trained at the latest step.
        self._latest = 0.0  # That step came this many seconds after the start.
        self._seconds = _FIRST_SECONDS
        self._tokens: list[int] = []
        self._steps: list[int] = []
        self._training: list[float] = []  # its first and last moment, in seconds from the start

    def add(self, now: float, tokens: int, steps: int = 0, training: bool = False) -> None:
        elapsed = max(now - self.started, 0)  # the clock may be set back
        while elapsed >= _MOST_BINS * self._seconds:
            for bins in (self._tokens, self._steps):
                bins[:] = [sum(bins[i : i + 2]) for i in range(0, len(bins), 2)]
            self._seconds *= 2
        place = int(elapsed / self._seconds)
        for bins, count in ((self._tokens, tokens), (self._steps, steps)):
            bins += [0] * (place + 1 - len(bins))
            bins[place] += count
        # A training includes the pauses before and after it, in which the KV cache is rebuilt.
        if training or self.in_training:
            self._training = [min([self._latest, *self._training]), elapsed]
        self.in_training, self._latest = training, elapsed

    def footer_fields(self, ended: float) -> dict[str, Any]:
        """The footer's timeline, which is absent if no step ended, as in a part of reused rows."""
        timeline: dict[str, Any] = {"seconds": self._seconds, "tokens": self._tokens}
        if any(self._steps):
            timeline["steps"] = self._steps
        if self._training:
            first, last = self._training
            if self.in_training:
                last = max(last, ended - self.started)
            timeline["training"] = [first, last]
        return {"timeline": timeline} if self._tokens else {}
