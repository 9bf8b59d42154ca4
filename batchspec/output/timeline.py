"""Records tokens generated over time, in a bounded size however long the time is."""

from typing import Any

_MOST_BINS = 64
_FIRST_SECONDS = 2**-4


class Timeline:
    """Equal time bins from `started`, which double in width whenever there would be too many."""

    def __init__(self, started: float) -> None:
        self.started = started
        self._seconds = _FIRST_SECONDS
        self._tokens: list[int] = []

    def add(self, now: float, tokens: int) -> None:
        elapsed = max(now - self.started, 0)  # the clock may be set back
        while elapsed >= _MOST_BINS * self._seconds:
            self._tokens = [sum(self._tokens[i : i + 2]) for i in range(0, len(self._tokens), 2)]
            self._seconds *= 2
        place = int(elapsed / self._seconds)
        self._tokens += [0] * (place + 1 - len(self._tokens))
        self._tokens[place] += tokens

    def footer_fields(self) -> dict[str, Any]:
        """The footer's timeline, which is absent if no step ended, as in a part of reused rows."""
        timeline = {"seconds": self._seconds, "tokens": self._tokens}
        return {"timeline": timeline} if self._tokens else {}
