import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchspec.inputs.formats.base import rebatch
from batchspec.inputs.options import InputOptions
from batchspec.inputs.source import open_source
from batchspec.job.estimate import sample as sampling
from batchspec.job.estimate.sample import STRATA, draw_sample
from running import write_prompts


@pytest.fixture(autouse=True)
def small_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sampling, "_WINDOW_ROWS", 4)


def draw(path="in.parquet", limit=None, seed=0):
    source = open_source(InputOptions(path=path), "out", ["prompt"])
    return draw_sample(source, source.plan(), limit, seed, seconds=60)


def ids(rows):
    return [row.values["id"][0].as_py() for row in rows]


def test_a_sample_is_seeded_and_its_first_rows_already_cover_the_input():
    write_prompts(count=6400)
    sample = draw()
    assert ids(sample.rows) == [row.index for row in sample.rows] == ids(draw().rows)
    assert ids(sample.rows) != ids(draw(seed=1).rows)
    assert len(set(ids(sample.rows))) == 4 * STRATA and sample.drawn_from == 6400
    assert sorted(index // 100 for index in ids(sample.rows[:STRATA])) == list(range(STRATA))
    followers = [row for row in sample.compared if row.index]
    assert ids(row.previous for row in followers) == [row.index - 1 for row in followers]
    limited = draw(limit=50)
    assert (sorted(ids(limited.rows)), limited.drawn_from) == (list(range(50)), 50)


def test_every_row_is_as_likely_to_come_early():
    """The strata of 96 rows have one row or two."""
    draws = (sampling._stratified(96, np.random.default_rng(seed)) for seed in range(300))
    early = Counter(index for rows in draws for index, _ in list(rows)[:24])
    assert len(early) == 96 and min(early.values()) > 45 and max(early.values()) < 105


def test_only_a_few_row_groups_are_read(monkeypatch):
    write_prompts(count=100_000, row_group_size=100)
    read, iter_batches = [], pq.ParquetFile.iter_batches

    def recording(file, rows, groups, **options):
        read.extend(groups)
        return iter_batches(file, rows, groups, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", recording)
    assert len(draw().rows) == 4 * STRATA
    assert STRATA <= len(read) < 1.2 * STRATA


def test_a_malformed_line_keeps_its_fault():
    lines = [json.dumps({"id": i, "prompt": "a"}) if i != 7 else "{" for i in range(20)]
    Path("in.jsonl").write_text("\n".join(lines))
    assert [row.index for row in draw("in.jsonl").rows if row.fault] == [7]


def test_large_rows_shorten_the_sample_without_changing_its_order(monkeypatch):
    write_prompts(count=1000)
    whole = ids(draw().rows)
    monkeypatch.setattr(sampling, "_MOST_BYTES", 2000)
    assert 10 < len(short := ids(draw().rows)) < 100 and short == whole[: len(short)]


def test_a_stream_is_counted_if_it_ends_in_time():
    write_prompts(count=5000)
    source = open_source(InputOptions(path="in.parquet"), "out", ["prompt"])
    plan = replace(source.plan(), files=None)
    source.read = lambda plan, wanted: rebatch(pq.read_table("in.parquet").to_batches(), 0, wanted)
    sample = draw_sample(source, plan, None, 0, seconds=60)
    assert (sample.drawn_from, sample.is_whole, len(sample.rows)) == (5000, True, 4 * STRATA)
    assert np.mean(ids(sample.rows[:100])) == pytest.approx(2500, abs=400)
    limited = draw_sample(source, plan, 300, 0, seconds=60)
    assert (limited.drawn_from, limited.is_whole) == (300, True) and max(ids(limited.rows)) < 300
    hurried = draw_sample(source, plan, None, 0, seconds=-1)
    assert not hurried.is_whole and max(ids(hurried.rows)) < hurried.drawn_from < 5000
