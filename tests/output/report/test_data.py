"""What the report says about the rows' content."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.output.derived.json_values import storage_type
from batchspec.output.folder import OutputFolder
from batchspec.output.report import charts, distribution, survey
from batchspec.output.report.loops import loop_period
from exports import shuffled_job
from reports import Page, report
from running import read_rows, write_prompts

FOLDER = OutputFolder(Path("out"))
SENTENCE = "The river runs to the sea, and é sea is never full. "


def set_columns(**columns):
    """Gives the job's rows these columns. Each function takes a row's index and sample."""
    for part in FOLDER.parts():
        table = pq.read_table(part)
        keys = list(
            zip(*table.select(["row_index", "sample_index"]).to_pydict().values(), strict=True)
        )
        for name, (kind, value) in columns.items():
            table = table.drop_columns({name} & set(table.schema.names))
            table = table.append_column(
                name, pa.array([value(*key) for key in keys], storage_type(kind)).cast(kind)
            )
        pq.write_table(table, part, row_group_size=7)


def test_duplicates_and_loops_are_counted_across_parts(jobs, tmp_path_factory, monkeypatch):
    def text(row, sample):
        special = {0: "<b>same</b>", 1: "<b>same</b>", 2: "twice", 3: f"{sample}: {SENTENCE * 4}"}
        return special.get(row, "twice " if (row, sample) == (9, 1) else f"{row} {sample}")

    monkeypatch.setattr(survey, "_BATCH_ROWS", 3)
    shuffled_job(jobs, tmp_path_factory)
    set_columns(completion=(pa.string(), text))
    page = report(jobs)
    assert "values" not in page.texts
    found = page["repetition"]
    assert "completion 58 texts duplicates 4 (6.9%) of the same input row 3 (5.2%)" in found
    assert "looping 2 (3.4%)" in found and "row 3 loops …The river" in found
    assert "<b>same</b> 2 copies, as in row 2 twice" in found and "4 copies" in found


def test_any_typed_column_has_its_distribution(jobs, tmp_path_factory):
    def verdict(row, sample):
        fields = {"label": "<i>" if row < 10 else "b", "score": row % 3, "sure": row == 0}
        return None if row == 29 else fields | {"tags": ["x"] * sample, "why": f"{row} {sample}"}

    kinds = {"label": pa.string(), "score": pa.int64(), "sure": pa.bool_(), "why": pa.string()}
    shuffled_job(jobs, tmp_path_factory)
    set_columns(
        verdict=(pa.struct(kinds | {"tags": pa.list_(pa.string())}), verdict),
        weight=(pa.float64(), lambda row, sample: row / 10 if row else float("nan")),
        extra=(pa.map_(pa.string(), pa.int8()), lambda *_: [("k", 1)]),
        calls=(pa.list_(pa.json_()), lambda *_: []),
        blob=(pa.binary(), lambda *_: b"x"),
        nothing=(pa.int8(), lambda *_: None),
    )
    page = report(jobs)
    values = page["values"]
    assert "verdict.label 56 values, 2 null b 38 (67.9%) <i> 18 (32.1%)" in values
    assert "from 0 to 2. 0 20 (35.7%) 1 18 (32.1%) 2 18 (32.1%)" in values
    assert "false 54 (96.4%) true 2 (3.6%)" in values
    assert "verdict.tags[] 28 values x 28" in values and "extra[].key 58 values k 58" in values
    assert "weight 58 values Mean 1.54, from 0.1 to 2.9. Infinite or not a number: 2." in values
    assert "verdict.why" not in values and "verdict.why 56 texts duplicates 0" in page["repetition"]
    assert "i" not in page.tags


def test_choices_rendered_prompts_and_gpu_hours(jobs):
    write_prompts()
    shutil.copytree(jobs.model, "moving")
    job = ["sampling.choices=[yes,no,never]", "sampling.temperature=0", "model.name=moving"]
    jobs.run(*job, "prompt.template='Is {{ prompt }} good?'")
    jobs.run(*job, "prompt.template='Is {{ prompt }} good?'", "output.prompt=true", "output.dir=b")
    page, chosen = report(jobs), Counter(row["completion"] for row in read_rows())
    assert all(f"{name} {chosen[name]} (" in page["values"] for name in ("yes", "no", "never"))
    assert "repetition" not in page.texts and "\N{EN DASH} GPU-hours" in page["header"]
    stored = [" ".join(row["prompt"].split()) for row in read_rows("b")]
    assert sum(f"prompt as rendered {prompt} id" in page["samples"] for prompt in stored) == 4

    (part,) = FOLDER.parts()
    footer = json.loads(pq.read_metadata(part).metadata[b"batchspec"])
    footer |= {"gpu": "H100", "started": 0, "ended": 5400}
    pq.write_table(
        pq.read_table(part).replace_schema_metadata({"batchspec": json.dumps(footer)}), part
    )
    shutil.rmtree("moving")
    assert "moving is not on this machine" in jobs.main("job=report", "output.dir=out")
    page = Page(Path("out/report.html"))
    assert "1.5 GPU-hours" in page["header"] and "hours on H100 1.5" in page["settings"]
    assert "set model.name" in page["samples"] and "as rendered" not in page["samples"]
    jobs.main("job=report", "output.dir=out", f"model.name={jobs.model}")
    assert "prompt as rendered" in Page(Path("out/report.html"))["samples"]


def test_a_loop_is_found_exactly_when_its_definition_holds():
    def loops(text):
        spans = ((period, max(4 * period, 100)) for period in range(1, len(text)))
        return any(n <= len(text) and text[-n:][p:] == text[-n:][:-p] for p, n in spans)

    rng, verdicts = random.Random(0), Counter()
    for _ in range(500):
        start, passage = (bytes(rng.choices(b"ab ", k=rng.randint(1, n))) for n in (50, 70))
        text = start + (passage * 200)[: rng.randint(60, 300)]
        verdicts[loops(text)] += 1
        assert bool(loop_period(text)) == loops(text)
    assert min(verdicts[True], verdicts[False]) > 100
    assert loop_period(f"{SENTENCE * 4}\ufffd".encode()) == len(SENTENCE.encode())
    assert loop_period(f"{SENTENCE * 9}The end.".encode()) is None


def test_a_distribution_holds_a_bounded_sample_of_all_its_values(monkeypatch):
    monkeypatch.setattr(distribution, "_SAMPLE", 500)
    field = distribution.Distribution(pa.int64())
    for start in range(0, 10_000, 100):
        field.add(pa.array(range(start, start + 100)))
    assert (field.counts, len(field.sample), field.least, field.most) == (None, 500, 0, 9999)
    assert field.total / field.finite == 4999.5 and 4500 < field.sample.mean() < 5500


@pytest.mark.parametrize(
    "numbers",
    [[0.0], [1.0, 1.0], [-3e-9, 2e-9], [-1.7e308, 1.7e308], [0, 5e-324], [1e300, *range(999)]],
)
def test_a_histogram_of_any_numbers_has_few_bars_and_every_value(numbers):
    chart = charts.number_chart(np.array(numbers, float), False)
    shares = [float(bar.tip.split()[-1].rstrip("%")) for bar in chart.bars]
    assert len(shares) <= 32 and sum(shares) == pytest.approx(100, abs=1)
