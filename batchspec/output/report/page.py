"""Fills the report's template. Jinja escapes every value."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import accumulate

import pyarrow as pa
from jinja2 import Environment, PackageLoader, StrictUndefined

from batchspec.output.card.summary import model_name, shown_settings
from batchspec.output.manifest import Manifest
from batchspec.output.report import charts, loops
from batchspec.output.report.cells import clipped, row_texts
from batchspec.output.report.examples import PER_REASON
from batchspec.output.report.fields import STATISTIC
from batchspec.output.report.survey import Survey

# A browser would drop or hide control characters, so they are shown as their pictures.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}


@dataclass(frozen=True)
class _Lengths:
    chart: charts.Chart
    total: int
    mean: float
    median: int
    p95: int
    longest: int


@dataclass(frozen=True)
class Examples:
    rows: list[pa.RecordBatch]
    prompts: list[str | None]  # Each row has one, unless it cannot be had.
    note: str | None = None  # This says why no prompt is shown.


def render_page(
    name: str, manifest: Manifest, expected: int | None, survey: Survey, examples: Examples
) -> bytes:
    """Render the report. `expected` is the complete job's count of rows, if it is known."""
    environment = Environment(
        loader=PackageLoader("batchspec.output.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,.0f}".format, "brief": _brief}
    environment.filters |= {"share": _share, "duration": _duration, "figure": _figure}
    environment.filters |= {"clipped": clipped}
    environment.tests["statistic"] = lambda column: bool(STATISTIC.fullmatch(column))
    rates, histogram = survey.throughput.rates(), survey.steps_by_accepted
    distributions = survey.data.distributions()
    page = environment.get_template("page.html").render(
        name=name,
        model=model_name(manifest),
        manifest=manifest,
        now=datetime.now(UTC),
        survey=survey,
        rows=survey.reasons.total(),
        expected=expected,
        rates=rates,
        throughput=rates and charts.throughput_chart(rates),
        per_step=rates and rates.tokens_per_step.any() and charts.tokens_per_step_chart(rates),
        spec_steps=histogram.total(),
        accepted=sum(kept * steps for kept, steps in histogram.items()),
        acceptance=histogram.total() and charts.acceptance_chart(histogram),
        prompts=_lengths(survey.prompt_lengths),
        completions=_lengths(survey.completion_lengths),
        failures=sorted(survey.failures.items(), key=lambda item: -item[1].rows),
        examples=list(zip(map(row_texts, examples.rows), examples.prompts, strict=True)),
        prompt_note=examples.note,
        distributions=distributions,
        histograms={
            name: charts.number_chart(field.sample, pa.types.is_integer(field.kind))
            for name, field in distributions.items()
            if field.finite and not field.is_categorical
        },
        texts=survey.data.texts(),
        loops=loops,
        gpu_hours=sum(s for name, s in survey.device_seconds.items() if name != "CPU") / 3600,
        per_reason=PER_REASON,
        settings={
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in shown_settings(manifest).items()
        },
    )
    return page.translate(_VISIBLE).encode(errors="backslashreplace")


def _lengths(rows_by_length: Counter[int]) -> _Lengths | None:
    if not rows_by_length:
        return None
    lengths, rows = sorted(rows_by_length), rows_by_length.total()
    ranks = list(zip(lengths, accumulate(rows_by_length[n] for n in lengths), strict=True))
    median, p95 = (next(n for n, rank in ranks if rank >= q * rows) for q in (0.5, 0.95))
    total = sum(length * count for length, count in rows_by_length.items())
    chart = charts.length_chart(rows_by_length)
    return _Lengths(chart, total, total / rows, median, p95, lengths[-1])


def _brief(number: float) -> str:
    """Format a number briefly enough for one of the page's summary tiles."""
    if number < 1e7:
        return f"{number:,.0f}"
    return f"{number / 1e6:,.1f}M" if number < 1e9 else f"{number / 1e9:,.2f}B"


def _figure(number: float) -> str:
    """Format a number of any size to about three significant digits."""
    return f"{number:,.0f}" if 100 <= abs(number) < 1e12 else f"{number:.3g}"


def _share(part: int, whole: int) -> str:
    """Format a percentage, without ever rounding it to 0% or 100%."""
    share = part / whole
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
