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

    def update(self, completions: list[Completion], live_tokens: int) -> None:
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
            if self._total is not None and self.rows:
                seconds_left = round((self._total - done) * elapsed / self.rows)
                line += f", {timedelta(seconds=seconds_left)} left"
            log.info("%s", line, extra=None if self._bar.disable else TO_FILE_ONLY)

    def close(self) -> str:
        """Returns the summary, which counts the tokens of finished rows alone."""
        self._bar.close()
        elapsed = time.monotonic() - self._started
        return (
            f"{self.rows:,} rows, {self.errors:,} errors, {self._tokens:,} tokens "
            f"in {elapsed:.1f} s: {self._tokens / elapsed:,.0f} tokens/s, "
            f"{self._tokens / max(self._steps, 1):.2f} tokens per step"
        )
