"""The text that `job=estimate` prints."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from batchspec.config.estimate import EstimateConfig
from batchspec.core.errors import error_code
from batchspec.core.options import MAX_SHARDS
from batchspec.job.estimate.projection import Projection, Range
from batchspec.job.estimate.records import Observations

_FEW_FINISHED = 30
_MUCH_UNSEEN = 0.1


@dataclass(frozen=True)
class Summary:
    config: EstimateConfig
    observed: Observations
    projection: Projection
    rows: int  # The figures are for this many input rows.
    is_whole: bool  # The job has no more.
    device: str
    loading_seconds: float

    def __str__(self) -> str:
        figures = [f"{name:<20}{value}" for name, value in self._figures()]
        notes = [f"Note: {note}" for note in self._notes()]
        return "\n".join([self._trial(), "", *figures, *[""] * bool(notes), *notes])

    @property
    def _samples(self) -> int:
        return self.rows * self.config.job.sampling.n

    @property
    def _finished(self) -> int:
        return sum(outcome.finished for outcome in self.observed.outcomes)

    def _trial(self) -> str:
        seconds = sum(step.seconds for step in self.observed.steps)
        return (
            f"In {_clock(seconds)} on {self.device}, {len(self.observed.outcomes):,} random output "
            f"rows were started and {self._finished:,} finished. For the whole job:"
        )

    def _figures(self) -> Iterator[tuple[str, str]]:
        job, mean, samples = self.config.job, self.projection, self._samples
        each = f", {job.sampling.n:,} for each of {self.rows:,} input rows" * (job.sampling.n > 1)
        yield "Rows", f"{samples:,}{each}"
        if job.recipe:
            yield "Calls", _amount(mean.calls * samples)
        cached = f"{mean.cached_tokens / mean.prompt_tokens:.0%} of them from the prefix cache"
        name = "Tokens read" if job.score else "Prompt tokens"
        yield name, f"{_amount(mean.prompt_tokens * samples)}, {cached}"
        if not job.score:
            yield "Completion tokens", _between(mean.output_tokens * samples)
            of_calls = f"{mean.cut_off / mean.calls:.1%} of calls"
            yield "Cut off", of_calls if job.recipe else f"{mean.cut_off:.1%}"
        yield "Failed", f"{mean.failed:.1%}{self._commonest_error()}"

        most, wanted = min(self.rows, MAX_SHARDS), f"{self.config.hours:g} h"
        fewest = mean.shards_for(samples, 3600 * self.config.hours - self.loading_seconds, most)
        shards = job.shard.count or fewest or 1
        seconds = (mean.shard_seconds(samples / shards) + self.loading_seconds) * shards
        yield (
            "GPU-hours",
            f"{_between(seconds * (job.engine.gpus / 3600))} with shard.count={shards}",
        )
        yield "Start-up", f"{_clock(self.loading_seconds + mean.warm_up_seconds)} in each shard"
        if job.shard.count:
            yield "Duration", self._duration(shards)
        if fewest:
            yield (
                f"Shards for {wanted}",
                f"shard.count={fewest}, which takes {self._duration(fewest)}",
            )
        else:
            yield f"Shards for {wanted}", f"none suffice: {most:,} take {self._duration(most)}"

    def _duration(self, shards: int) -> str:
        slowest = self.projection.slowest_seconds(self._samples, shards) + self.loading_seconds
        return f"{_clock(slowest.likely)} ({_clock(slowest.low)} to {_clock(slowest.high)})"

    def _commonest_error(self) -> str:
        failed = [outcome for outcome in self.observed.outcomes if outcome.error]
        for code, _ in Counter(error_code(str(each.error)) for each in failed).most_common(1):
            first = next(each for each in failed if error_code(str(each.error)) == code)
            return f", most like row {first.row_index}: {first.error!r:.200}"
        return ""

    def _notes(self) -> Iterator[str]:
        mean, job = self.projection, self.config.job
        if not self.is_whole:
            yield (
                f"the input is a stream, and only its first {self.rows:,} rows were read in time. "
                "The figures are for those: scale them to its length."
            )
        if self._finished < min(_FEW_FINISHED, self._samples):
            yield "few rows finished, so all this is rough. Raise estimate.minutes."
        if mean.unseen > _MUCH_UNSEEN:
            yield (
                f"{mean.unseen:.0%} of the time is for outputs that would grow longer than any "
                "seen. Raise estimate.minutes to narrow the range."
            )
        if mean.unevenness > 1:
            yield (
                f"part of the input takes {mean.unevenness:.1f} times the mean, and the shard "
                "count allows for it. A shuffled input would need fewer shards."
            )
        if mean.failed > job.output.max_error_rate:
            yield "so many rows fail that output.max_error_rate would stop the job."
        if job.output.keep_from:
            yield "the figures include the rows that output.keep_from would supply."
        if self.device == "CPU":
            yield "the trial ran on a CPU, so the hours are this machine's and not a GPU's."


def _amount(value: float) -> str:
    """Three significant digits are more than any of these figures has."""
    digits = np.format_float_positional(value, 3, fractional=False, trim="-")
    return f"{float(digits):,.0f}" if value >= 100 else digits


def _between(amount: Range) -> str:
    return f"{_amount(amount.likely)} ({_amount(amount.low)} to {_amount(amount.high)})"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
