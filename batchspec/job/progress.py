"""Reports progress: a bar on a terminal, plain lines in a log or pipe, and a closing summary."""

import logging
import sys
import time
from datetime import timedelta

from tqdm import tqdm

from batchspec.core.completion import Completion
from batchspec.job.logs import TO_FILE_ONLY

log = logging.getLogger(__name__)

# A line is logged every twentieth of the time so far, within these bounds, so that long jobs keep
# short logs.
_LINE_SECONDS = 10.0
_MAX_LINE_SECONDS = 300.0


class Meter:
    """Counts this run's output rows: one for each sample of an input row."""

    def __init__(self, done_before: int, total: int | None) -> None:
        self.rows = self.errors = self.capped = self.rejected = 0
        self._before, self._total = done_before, total
        self._tokens = self._steps = self._live_tokens = 0
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            total=total,
            initial=done_before,
            unit="row",
            disable=not sys.stderr.isatty(),
            smoothing=0,
            miniters=0,  # the rates move even while no row finishes
        )

    def update(self, completions: list[Completion], live_tokens: int, running: int) -> None:
        self.rows += len(completions)
        self.errors += sum(c.error is not None for c in completions)
        self.capped += sum(c.finish_reason == "length" for c in completions)
        self.rejected += sum(c.finish_reason == "rejected" for c in completions)
        self._tokens += sum(c.completion_tokens for c in completions)
        self._steps += sum(c.num_steps for c in completions)
        self._live_tokens += live_tokens
        now = time.monotonic()
        elapsed = max(now - self._started, 1e-9)
        rates = f"{self._live_tokens / elapsed:,.0f} tokens/s, {self.errors:,} errors"
        self._bar.set_postfix_str(rates, refresh=False)
        self._bar.update(len(completions))
        if now - self._last_line >= min(max(_LINE_SECONDS, elapsed / 20), _MAX_LINE_SECONDS):
            self._last_line = now
            done = self._before + self.rows
            line = f"{done:,}{'' if self._total is None else f'/{self._total:,}'} rows, {rates}"
            if (seconds := self._seconds_left(elapsed, running)) is not None:
                line += f", {timedelta(seconds=round(seconds))} left"
            log.info("%s", line, extra=None if self._bar.disable else TO_FILE_ONLY)

    def _seconds_left(self, elapsed: float, running: int) -> float | None:
        """Counts the running rows' tokens as partial rows, at the finished rows' mean length."""
        if self._total is None or not self.rows:
            return None
        unfinished = max(0, self._live_tokens - self._tokens)
        # A recipe's cancelled calls leave tokens that belong to no row, so `running` is a bound.
        partial = min(running, self.rows * unfinished / max(self._tokens, 1))
        if partial > self.rows:  # The first rows to finish are the shortest, and tell little.
            return None
        done = self.rows + partial
        return max(0, self._total - self._before - done) * elapsed / done

    def close(self) -> str:
        """Returns the summary, which counts the tokens of finished rows alone."""
        self._bar.close()
        elapsed = time.monotonic() - self._started
        return (
            f"{self.rows:,} rows, {self.errors:,} errors, {self._tokens:,} tokens "
            f"in {elapsed:.1f} s: {self._tokens / elapsed:,.0f} tokens/s, "
            f"{self._tokens / max(self._steps, 1):.2f} tokens per step"
        )
