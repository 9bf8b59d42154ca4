"""The geometry of the report's bar charts. Positions are percentages of the plot."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count

import numpy as np
from numpy.typing import NDArray

from batchspec.output.report.throughput import Rates

_LENGTH_BINS, _NUMBER_BINS = 40, 30
_MOST_PAUSES = 30
_Ticks = Sequence[tuple[float, float]]  # a position and its value


@dataclass(frozen=True)
class Bar:
    height: float
    tip: str
    training: bool = False


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]  # All bars have the same width.
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float] = field(default_factory=list)  # the positions of vertical lines


def throughput_chart(rates: Rates) -> Chart:
    return _time_chart(rates, rates.tokens_per_second.tolist(), "{:,.0f} tokens/s")


def tokens_per_step_chart(rates: Rates) -> Chart:
    return _time_chart(rates, rates.tokens_per_step.tolist(), "{:.2f} tokens per step")


def _time_chart(rates: Rates, values: list[float], label: str) -> Chart:
    unit, size = next(
        (unit, size)
        for unit, size in (("hours", 3600), ("minutes", 60), ("seconds", 1))
        if rates.seconds >= 3 * size or size == 1
    )
    span = rates.seconds / size
    width, training = span / len(values), rates.training.tolist()
    tips = [
        f"{i * width:.4g} to {(i + 1) * width:.4g} {unit}: {label.format(value)}"
        + ", while training" * training[i]
        for i, value in enumerate(values)
    ]
    step = _round_step(span / 6)
    ticks = [(100 * i * step / span, i * step) for i in range(int(span / step) + 1)]
    pauses = rates.pauses if len(rates.pauses) <= _MOST_PAUSES else []
    chart = _chart(values, tips, f"{unit} of running time", ticks)
    bars = [replace(bar, training=flag) for bar, flag in zip(chart.bars, training, strict=True)]
    return replace(chart, bars=bars, marks=[100 * pause / rates.seconds for pause in pauses])


def acceptance_chart(steps_by_accepted: Counter[int]) -> Chart:
    """Bar k is the share of the steps with drafts that accepted at least k of them."""
    total, deepest = steps_by_accepted.total(), max(max(steps_by_accepted), 1)
    reached = [*accumulate(steps_by_accepted[k] for k in range(deepest, 0, -1))][::-1]
    shares = [100 * steps / total for steps in reached]
    tips = [
        f"position {k}: {steps / total:.1%}, {steps:,} of {total:,} steps"
        for k, steps in enumerate(reached, 1)
    ]
    every = math.ceil(deepest / 16)
    ticks = [(100 * (i + 0.5) / deepest, i + 1) for i in range(0, deepest, every)]
    return _chart(shares, tips, "draft position", ticks, "%")


def length_chart(rows_by_length: Counter[int]) -> Chart:
    least, most = min(rows_by_length), max(rows_by_length)
    width = _whole_step((most - least + 1) / _LENGTH_BINS)
    first = least // width
    rows = [0] * (most // width - first + 1)
    for length, number in rows_by_length.items():
        rows[length // width - first] += number
    starts = [(first + i) * width for i in range(len(rows))]
    tips = [
        f"{start:,}{f' to {start + width - 1:,}' * (width > 1)} tokens: {number:,} rows"
        for start, number in zip(starts, rows, strict=True)
    ]
    step, inset = _whole_step(len(rows) / 6), 0.5 * (width == 1)
    ticks = [
        (100 * (i + inset) / len(rows), start)
        for i, start in enumerate(starts)
        if (first + i) % step == 0
    ]
    return _chart(rows, tips, "tokens", ticks)


def number_chart(sample: NDArray[np.float64], are_whole: bool) -> Chart:
    """A histogram in percent. The end bars take the outliers, which would flatten the others."""
    low, high = np.quantile(sample, [0.005, 0.995], method="nearest").tolist()
    least = max(high / _NUMBER_BINS - low / _NUMBER_BINS, abs(high) * 1e-5) or 1
    width = _whole_step(least) if are_whole else _round_step(least)
    first, last = math.floor(low / width), math.floor(high / width)
    if not are_whole and last > first and last * width == high:
        last -= 1  # A bound such as a probability of 1 gets no bar of its own.
    bins = np.floor(sample.clip(low, high) / width).clip(first, last) - first
    shares = (
        100 * np.bincount(bins.astype(int), minlength=last - first + 1) / len(sample)
    ).tolist()
    edges = [(first + i) * width for i in range(len(shares) + 1)]
    bounds = zip([sample.min(), *edges[1:-1]], [*edges[1:-1], sample.max()], shares, strict=True)
    tips = [f"{start:,.6g} to {stop:,.6g}: {share:.1f}%" for start, stop, share in bounds]
    step = _whole_step(len(shares) / 5)
    ticks = [(100 * i / len(shares), at) for i, at in enumerate(edges) if (first + i) % step == 0]
    return _chart(shares, tips, "", ticks, "%")


def _chart(
    values: Sequence[float],
    tips: Sequence[str],
    x_title: str,
    x_ticks: _Ticks,
    unit: str = "",
) -> Chart:
    step = _whole_step(max(values) / 5)
    steps = max(math.ceil(max(values) / step), 1)
    bars = [Bar(100 * v / (steps * step), tip) for v, tip in zip(values, tips, strict=True)]
    y_ticks = [(100 * i / steps, i * step) for i in range(steps + 1)]
    return Chart(bars, x_title, _labelled(x_ticks), _labelled(y_ticks, unit))


def _round_step(least: float) -> float:
    """The first of 1, 2, 5, 10, ... times a power of ten that is at least `least`."""
    powers = (10.0**power for power in count(math.floor(math.log10(least))))
    return next(m * power for power in powers for m in (1, 2, 5) if m * power >= least)


def _whole_step(least: float) -> int:
    return round(_round_step(max(least, 1)))


def _labelled(ticks: _Ticks, unit: str = "") -> list[tuple[float, str]]:
    """Label an axis's ticks with one suffix, the largest that leaves at most one decimal."""
    values = [value for _, value in ticks]
    suffix, size = next(
        (suffix, size)
        for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3), ("", 1))
        if size == 1 or (max(values) >= max(size, 1e4) and not any(v % (size / 10) for v in values))
    )
    return [(at, f"{value / size:,.7g}{suffix * bool(value)}{unit}") for at, value in ticks]
