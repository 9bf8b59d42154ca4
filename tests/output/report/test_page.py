import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.output.folder import OutputFolder
from batchspec.output.report import charts, examples, survey
from batchspec.output.report.cells import cell_text
from batchspec.output.report.throughput import Throughput
from batchspec.output.timeline import Timeline
from reports import Page, report
from running import read_rows, write_prompts

FOLDER = OutputFolder(Path("out"))


def footer_of(path):
    return json.loads(pq.read_metadata(path).metadata[b"batchspec"])


def test_the_report_agrees_with_the_rows(jobs, monkeypatch):
    monkeypatch.setattr(survey, "_BATCH_ROWS", 3)
    pq.write_table(pa.table({"prompt": ["a", None, "ccc", "", None, "a", "bb"]}), "in.parquet")
    job = ["sampling.ignore_eos=true", "sampling.max_tokens=10", "shard.count=2"]
    job += ["drafter=model", f"drafter.name={jobs.model}", "drafter.tokens=3"]
    jobs.run(*job, "shard.index=0")
    assert "Incomplete: 3 of 7 rows" in report(jobs)["header"]
    jobs.run(*job, "shard.index=1", "output.flush_seconds=0")
    page = report(jobs)
    assert "Complete. 7 rows 3 errors 83 prompt tokens 40 completion tokens" in page["header"]
    assert "2.50 tokens per step" in page["header"]
    assert re.search(r"stop 0 \(0.0%\) .* length 4 \(57.1%\) .* error 3 \(42.9", page["reasons"])
    assert "position 3: 100.0%, 8 of 8 steps" in page["acceptance"]
    assert "24 of 24 drafts" in page["acceptance"]
    assert "10 tokens: 4 rows" in page["completions"]
    assert f"{read_rows()[0]['prompt_tokens']} tokens: 2 rows" in page["prompts"]
    assert re.search(r"null_prompt 2 of the rows .* empty_prompt 1 of .* row 3", page["errors"])
    assert re.findall(r"Row (\d), sample 0", page["samples"]) == list("0256134")
    assert "tokens/s" in page["throughput"] and "timeline" not in page["throughput"]
    assert "sampling.max_tokens 10" in page["settings"] and "drafter model" in page["settings"]
    assert sum(sum(footer_of(part)["timeline"]["tokens"]) for part in FOLDER.parts()) == 40


def test_all_text_is_escaped_and_nothing_is_fetched(jobs):
    markup = '</dd><script>x</script><img src="y" onerror=z>'
    columns = {"prompt": [markup, "x"], markup: [[markup], None], "n": [{markup: 1}, None]}
    pq.write_table(pa.table(columns), "in.parquet")
    Path("t.jinja").write_text("<iframe>{{ prompt }}")
    out = "<a href>"
    jobs.run("prompt.template_file=t.jinja", "sampling.stop='<object>'", f"output.dir='{out}'")
    (part,) = OutputFolder(Path(out)).parts()
    table = pq.read_table(part)
    for name, values in {"completion": [f"\0{markup}"] * 2, "error": [None, markup]}.items():
        table = table.set_column(table.schema.get_field_index(name), name, [values])
    pq.write_table(table, part)
    jobs.main("job=report", f"output.dir='{out}'")
    page = Page(Path(out, "report.html"))
    assert not page.tags & {"script", "img", "iframe", "object", "a", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert f"completion ␀{markup}" in page["samples"] and markup in page["errors"]
    assert "<iframe>" in page["settings"] and "<object>" in page["settings"]
    assert page["header"].startswith(out)


def test_jobs_with_no_parts_only_errors_or_no_drafts(jobs):
    assert "holds no job" in jobs.main("job=report", "output.dir=out", status=2)
    pq.write_table(pa.table({"prompt": [None, "a"]}), "in.parquet")
    jobs.run("input.limit=0", "output.dir=empty")
    page = report(jobs, "empty")
    assert "Complete. 0 rows" in page["header"] and "svg" not in page.tags
    jobs.run("shard.count=2", "shard.index=0")
    page = report(jobs)
    assert "error 1 (100.0%)" in page["reasons"] and "No row has" in page["completions"]
    jobs.run("shard.index=1", "drafter=none")
    assert "No draft was verified" in report(jobs)["acceptance"]
    FOLDER.parts()[0].write_bytes(b"broken")
    assert "is damaged" in jobs.main("job=report", "output.dir=out", status=2)


def test_kept_rows_count_as_rows_but_not_as_speed_or_acceptance(jobs):
    write_prompts()
    jobs.run("drafter=model", f"drafter.name={jobs.model}", "drafter.tokens=2")
    jobs.run("output.keep_from=out", "output.redo=error", "output.dir=again")
    page = report(jobs, "again")
    assert "earlier job: 12" in page["header"] and "12 rows" in page["header"]
    assert "No part records" in page["throughput"] and "No draft" in page["acceptance"]


def test_parts_without_a_timeline_or_any_footer(jobs):
    write_prompts()
    jobs.run()
    (part,) = FOLDER.parts()
    table, footer = pq.read_table(part), footer_of(part)
    del footer["timeline"]
    pq.write_table(table.replace_schema_metadata({"batchspec": json.dumps(footer)}), part)
    assert "spread evenly: 1" in report(jobs)["throughput"]
    pq.write_table(table.replace_schema_metadata(), part)
    assert "Complete. 12 rows" in report(jobs)["header"]


def test_sample_rows_are_few_and_do_not_depend_on_the_parts(jobs, monkeypatch):
    monkeypatch.setattr(examples, "_BATCH_ROWS", 2)
    write_prompts(count=40)
    jobs.run("sampling.ignore_eos=true", "sampling.max_tokens=1")
    (part,) = FOLDER.parts()
    before = report(jobs)["samples"]
    shown = re.findall(r"Row (\d+), sample 0 .*? id (\d+)", before)
    assert len(shown) == 4 and all(row == own for row, own in shown)
    table = pq.read_table(part).sort_by([("id", "descending")])
    pq.write_table(table[:25], part, row_group_size=7)
    pq.write_table(table[25:], FOLDER.part_path(0, 1), row_group_size=7)
    assert report(jobs)["samples"] == before


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (pa.scalar(b"\xff" * 10**6), f"(1,000,000 bytes: {'ff ' * 16}…)"),
        (pa.scalar([-0.123456789] * 5000), f"[{'-0.123457, ' * 12}… 4,988 more]"),
        (pa.scalar({"a": [None, "é"], "b": True}), '{a: [null, "é"], b: True}'),
        (pa.scalar([("k", 1)], pa.map_(pa.string(), pa.int8())), '[{key: "k", value: 1}]'),
        (pa.scalar(2**62, pa.timestamp("us")), f"(timestamp[us]: {2**62})"),
        (pa.array([b"a\xff"]).view(pa.string())[0], "a\ufffd"),
        (pa.scalar("", pa.large_string()), ""),
        (pa.scalar(b""), "(0 bytes)"),
        (pa.scalar(None), None),
    ],
)
def test_any_value_has_a_text(value, text):
    assert cell_text(value) == text


def test_long_and_deep_values_are_shortened():
    text = cell_text(pa.scalar(f"start{'x' * 10**6}end"))
    assert len(text) < 3100 and text.startswith("start") and text.endswith("end")
    assert len(cell_text(pa.scalar([[[["x" * 900] * 13] * 13] * 13] * 2))) < 3000


def test_a_timeline_stays_small_and_keeps_every_token_in_its_bin():
    timeline, times = Timeline(1000.0), np.arange(0, 86400, 7.0)
    timeline.add(990.0, 0)
    for elapsed in times:
        timeline.add(1000 + elapsed, 3)
    seconds, tokens = timeline.footer_fields(87400.0)["timeline"].values()
    assert 32 < len(tokens) <= 64
    assert tokens == (3 * np.bincount((times // seconds).astype(int))).tolist()


@pytest.mark.parametrize(
    ("commit", "expected"),
    [
        (2.5, [3, 14]),
        (5, [5, 14]),  # A part that ends in the first pause cannot know its cause.
        (9, [3, 9, 9, 14]),
        (12, [3, 12, 12, 14]),
        (14.5, [3, 14]),
    ],
)
def test_the_training_mark_covers_both_rebuilds_of_the_cache(commit, expected):
    """Steps pause from second 3 to 8 before the training, and from 10 to 14 after it."""
    steps = [(1, False), (2, False), (3, False), (8, True), (10, True), (14, False), (15, False)]
    marks, timeline = [], Timeline(0.0)
    for ended in (commit, 16.0):
        for second, training in steps:
            if timeline.started < second <= ended:
                timeline.add(second, 1, 1, training)
        if mark := timeline.footer_fields(ended)["timeline"].get("training"):
            marks += [timeline.started + second for second in mark]
        timeline = Timeline(ended, timeline.in_training)
    assert marks == expected


def test_throughput_adds_shards_and_cuts_out_pauses():
    throughput = Throughput()
    for started, ended, timeline in [
        (10**6, 10**6 + 4, {}),
        (100, 106, {"timeline": {"seconds": 4, "tokens": [40, 40]}}),
        (102, 104, {"timeline": {"seconds": 1, "tokens": [5, 7]}}),
    ]:
        throughput.add({"started": started, "ended": ended, "completion_tokens": 12, **timeline})
    rates = throughput.rates()
    assert rates.tokens_per_second.tolist() == [10, 10, 15, 17, 20, 20, 3, 3, 3, 3]
    assert (rates.seconds, rates.pauses, rates.paused_seconds) == (10, [6], 10**6 - 106)


def test_a_position_counts_the_steps_that_kept_at_least_that_many_drafts():
    chart = charts.acceptance_chart(Counter({0: 5, 1: 3, 3: 2}))
    assert [bar.tip.split()[2] for bar in chart.bars] == ["50.0%,", "20.0%,", "20.0%,"]
    assert [bar.height for bar in charts.acceptance_chart(Counter({0: 5})).bars] == [0]


def test_a_length_histogram_has_few_bars_and_every_row():
    chart = charts.length_chart(Counter({3: 2, 4999: 1, 5000: 4, 131072: 1}))
    assert len(chart.bars) == 27
    assert [text for _, text in chart.x_ticks] == ["0", "25k", "50k", "75k", "100k", "125k"]
    assert [bar.tip for bar in chart.bars if bar.height] == [
        "0 to 4,999 tokens: 3 rows",
        "5,000 to 9,999 tokens: 4 rows",
        "130,000 to 134,999 tokens: 1 rows",
    ]
