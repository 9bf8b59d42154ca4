"""Rows are committed exactly once through power cuts, races and full disks."""

import errno
import os
import random
import shutil
import signal
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.work import Progress, Work
from batchspec.job.pipeline import ErrorGuard, run_pipeline
from batchspec.job.progress import Meter
from batchspec.output import durable, writer
from batchspec.output.folder import OutputFolder, read_footer
from batchspec.output.schema import InputRow, OutputColumns
from batchspec.output.shards import Ledger, Shard
from running import texts, write_prompts

ROW = pa.record_batch({"id": [0]})
JOB = ["drafter=none", "sampling.max_tokens=2"]


@pytest.fixture
def folder(tmp_path):
    (folder := OutputFolder(tmp_path / "out")).create()
    return folder


def part_writer(folder, shard=0):
    return writer.PartWriter(folder, OutputColumns(ROW.schema, False, False), shard, 0, 100, {})


def finished(index):
    completion = Completion(row_index=index, sample_index=0, text="", finish_reason="stop")
    return InputRow(ROW, ROW.nbytes, 0), completion


def add_row(parts, index):
    parts.add(*finished(index))


def test_a_part_is_synced_before_it_has_a_name_and_its_folder_after(folder, monkeypatch):
    part, synced = folder.part_path(0, 0), []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), part.exists())))
    with part_writer(folder) as parts:
        add_row(parts, 0)
        parts.commit()
    assert [(stat.st_ino, named) for stat, named in synced] == [
        (part.stat().st_ino, False),
        (folder.data.stat().st_ino, True),
    ]
    assert synced[0][0].st_size == part.stat().st_size


def test_a_link_that_fails_for_want_of_space_is_not_taken_for_a_lost_race(tmp_path, monkeypatch):
    def full(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "link", full)
    (staged := tmp_path / "staged").touch()
    with pytest.raises(OSError, match="No space"):
        durable.publish(staged, tmp_path / "file")
    assert os.listdir(tmp_path) == []


def test_a_commit_sweeps_only_what_can_never_be_published(folder):
    def staged(shard, number):
        path = durable.staging_path(folder.staging, folder.part_path(shard, number).stem)
        path.touch()
        return path

    staged(1, 0)
    in_use = {staged(0, 0), staged(1, 1), staged(2, 0)}
    with part_writer(folder, shard=1) as parts:
        add_row(parts, 0)
        parts.commit()
    assert set(folder.staging.iterdir()) == in_use


def test_rows_that_keep_arriving_do_not_put_off_the_commit(folder, monkeypatch):
    now = 1000
    monkeypatch.setattr(writer, "time", SimpleNamespace(time=lambda: now, monotonic=lambda: now))
    with part_writer(folder) as parts:
        for index in range(3):
            add_row(parts, index)
            now += 20
        assert 0 < parts.seconds_left <= 100 - 60
        parts.commit()
        add_row(parts, 3)
        assert parts.seconds_left > 100 - 20


def test_a_footer_bounds_the_rows_of_all_row_groups(folder, monkeypatch):
    """A job that keeps rows skips the parts whose bounds miss its shard."""
    monkeypatch.setattr(writer, "_BUFFER_ROWS", 1)
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    with part_writer(folder) as parts:
        for index in (9, 2, 5):
            add_row(parts, index)
        parts.commit()
    with pq.ParquetFile(folder.part_path(0, 0)) as part:
        assert (part.num_row_groups, read_footer(part)["row_index"]) == (3, [2, 9])


def pipeline(folder, feed, steps):
    with part_writer(folder) as parts, closing(Meter(0, None)) as meter:
        run_pipeline(feed, steps, parts, meter, ErrorGuard(1, 100))


def committed_rows(folder):
    return [row for row, _, _ in texts(folder.path)]


def test_a_failed_read_is_raised_once_the_rows_read_before_it_are_committed(folder):
    def feed():
        yield [Work(index, [0], [1], None) for index in range(3)]
        raise Incomplete("the server is down")

    def steps(work):
        for item in [item for item in work if item]:  # all are still running when the read fails
            yield Progress([finished(item.row_index)], 1, 0)

    with pytest.raises(Incomplete, match="server is down"):
        pipeline(folder, feed(), steps)
    assert committed_rows(folder) == [0, 1, 2]


def test_a_failed_step_is_raised_once_the_finished_rows_are_committed(folder):
    def steps(work):
        yield Progress([finished(0)], 1, 1)
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        pipeline(folder, [], steps)
    assert committed_rows(folder) == [0]


def test_a_signal_commits_the_steps_that_the_writer_had_not_caught_up_with(folder, monkeypatch):
    ahead, over = threading.Event(), threading.Event()

    def steps(work):
        yield from (Progress([finished(index)], 1, 1) for index in range(5))
        ahead.set()
        over.wait(60)

    def lag():
        assert ahead.wait(60)
        signal.raise_signal(signal.SIGTERM)

    before(monkeypatch, writer.PartWriter, "count_step", lag)
    with pytest.raises(Incomplete, match="SIGTERM"):
        pipeline(folder, [], steps)
    over.set()
    assert committed_rows(folder) == [0, 1, 2, 3, 4]


def test_a_stream_that_ends_elsewhere_than_before_is_refused(folder):
    folder.record_stream_length(12)
    folder.record_stream_length(12)
    with pytest.raises(BatchspecError, match="has 11 rows now, but had 12 before"):
        folder.record_stream_length(11)


def test_the_ledger_lacks_only_its_own_samples_that_are_not_done():
    ledger = Ledger(range(2, 12, 3), 2)
    ledger.add(*np.array([(2, 0), (2, 1), (5, 1)]).T)
    pairs = np.array([(row, sample) for row in range(-1, 15) for sample in range(3)])
    assert pairs[ledger.lacks(*pairs.T)].tolist() == [[5, 0], [8, 0], [8, 1], [11, 0], [11, 1]]


@pytest.mark.parametrize("rows", [range(7, 19), range(2, 30, 3)], ids=["counted", "stream"])
def test_the_ledger_lists_exactly_the_samples_that_are_missing(rows):
    ledger, missing = Ledger(rows, 3), [(row, sample) for row in rows for sample in range(3)]
    rng = random.Random(0)
    while missing:
        ledger.add(*np.array([missing.pop(rng.randrange(min(8, len(missing))))]).T)
        for start, stop in [(0, 99), *((start, start + 4) for start in range(32))]:
            expected = [(row, sample) for row, sample in missing if start <= row < stop]
            pending = ledger.pending(start, stop)
            assert [(row, sample) for row, samples in pending for sample in samples] == expected
            assert ledger.wanted(start, stop) == bool(expected)


def test_a_part_that_a_listing_skipped_is_still_read(jobs):
    write_prompts(count=3)
    jobs.run(*JOB, "engine.max_requests=1", "output.flush_seconds=0")
    folder = OutputFolder(Path("out"))
    assert folder.list_parts()[0][0] == [0, 1, 2]
    assert folder.committed(folder.manifest(), Shard(0, 1), [0, 2]).missing == 0


def before(monkeypatch, owner, method, act):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: (act(), original(*args))[1])


def test_a_task_loses_to_one_that_commits_just_after_it_has_read_the_progress(jobs, monkeypatch):
    write_prompts(count=3)
    jobs.run(*JOB, "output.dir=other")
    (part,) = Path("other/data").iterdir()
    before(monkeypatch, Meter, "__init__", lambda: shutil.copy(part, "out/data"))
    assert "another task is running this shard" in jobs.run(*JOB, status=75)
    assert texts() == texts("other")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("sampling.seed=1", "sampling.seed was 0 and is now 1"),
        ("input.path=other.parquet", "another task planned another input"),
    ],
)
def test_a_task_that_loses_the_manifest_to_a_different_job_is_refused(
    jobs, monkeypatch, change, named
):
    write_prompts(count=3)
    write_prompts("other.parquet", count=3, first=1)
    jobs.run(*JOB, "output.dir=other")
    manifest = "other/manifest.json"
    before(monkeypatch, OutputFolder, "publish_manifest", lambda: shutil.copy(manifest, "out"))
    assert named in jobs.run(*JOB, change, status=2)
    assert texts() == []
