"""A part belongs to one job, and damage to a part or a manifest is found and named."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from batchspec.core.errors import BatchspecError
from batchspec.engine.runtime import Runtime
from batchspec.job.progress import Meter
from batchspec.output.folder import OutputFolder, verify_part
from batchspec.output.manifest import ADDED_KEYS, Manifest
from batchspec.output.reuse import EarlierJob
from batchspec.output.schema import OutputColumns
from batchspec.output.shards import Ledger
from running import read_rows, write_prompts

PART = Path("out/data/part-00000-000000.parquet")
RELEASED = Path(__file__).parents[1] / "job" / "released" / "format_1"
JOB = ["drafter=none", "sampling.max_tokens=2"]
STATUS = ["job=status", "output.dir=out"]


@pytest.fixture(autouse=True)
def prompts(jobs):
    write_prompts(count=3)


def test_a_task_writes_nothing_into_the_job_that_replaced_its_own(jobs, monkeypatch):
    jobs.run(*JOB, "output.dir=new", "shard.count=2", "shard.index=1")
    before = {path: path.read_bytes() for path in Path("new").rglob("*") if path.is_file()}
    start = Meter.__init__

    def replace_the_folder(*arguments):
        shutil.rmtree("out")
        shutil.copytree("new", "out")
        start(*arguments)

    monkeypatch.setattr(Meter, "__init__", replace_the_folder)
    assert "no longer holds the job that this task started" in jobs.run(*JOB, status=2)
    shutil.rmtree("new")
    Path("out").rename("new")
    assert {p: p.read_bytes() for p in Path("new").rglob("*") if p.is_file()} == before


def test_another_jobs_part_is_never_counted(jobs):
    jobs.run(*JOB)
    jobs.run(*JOB, "output.dir=other")
    for foreign in (Path("other"), RELEASED / "finished"):
        shutil.copy(foreign / "data" / PART.name, PART)
        for arguments in (
            *([f"job={command}", "output.dir=out"] for command in ("status", "report", "export")),
            jobs.arguments(*JOB),
            jobs.arguments(*JOB, "output.keep_from=out", "output.dir=new"),
            jobs.arguments(*JOB, "input.path=out", "output.dir=new"),
        ):
            assert f"{PART} was written by another job" in jobs.main(*arguments, status=2)


def test_a_flipped_bit_is_found_anywhere_in_a_part(jobs):
    jobs.run(*JOB)
    assert "1 of 1 parts match" in jobs.main(*STATUS, "status.verify=true")
    whole, manifest = PART.read_bytes(), OutputFolder(Path("out")).manifest()
    rng = random.Random(0)
    # Without the names that lead to it, the checksum is absent, and the rows are still whole.
    names = {whole.rfind(name) + i for name in (b"\tbatchspec", b"checksum") for i in range(-3, 10)}
    for place in rng.sample(sorted(set(range(len(whole))) - names), 300):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.randrange(8)
        PART.write_bytes(damaged)
        with pytest.raises(BatchspecError, match=PART.name):
            verify_part(PART, manifest)
    assert f"{PART} " in jobs.main(*STATUS, "status.verify=true", status=2)


def test_a_damaged_page_is_not_copied_into_another_job(jobs):
    jobs.run(*JOB)
    PART.write_bytes(PART.read_bytes().replace(b"row 1", b"row 7", 1))
    assert f"{PART} is damaged" in jobs.run(*JOB, "output.keep_from=out", "output.dir=a", status=2)
    assert PART.name in jobs.run(*JOB, "input.path=out", "output.dir=b", status=2)


def test_parts_without_checksums_are_read_and_said_to_have_none(jobs):
    shutil.copytree(RELEASED / "finished", "out")
    assert "have no checksum" in jobs.main(*STATUS, "status.verify=true")


def test_repeated_rows_are_named_with_a_remedy_that_works(jobs):
    jobs.run(*JOB)
    copy = shutil.copy(PART, PART.with_name("part-00000-000001.parquet"))
    for arguments in (STATUS, jobs.arguments(*JOB)):
        printed = jobs.main(*arguments, status=2)
        assert f"3 repeated rows, which are also in {PART}: delete {copy}, and" in printed
    copy.unlink()
    jobs.main(*STATUS)


def test_clutter_in_the_data_folder_is_ignored(jobs):
    Path("out/data").mkdir(parents=True)
    for name in (".DS_Store", "_SUCCESS", f"._{PART.name}", ".nfs00000000a1"):
        Path("out/data", name).write_text("clutter")
    jobs.run(*JOB)
    jobs.main(*STATUS)
    jobs.run(*JOB, "input.path=out", "output.dir=next")
    assert len(read_rows("next")) == 3


def test_a_manifest_with_a_value_missing_or_of_another_kind_is_refused(jobs):
    jobs.run(*JOB)
    path = Path("out/manifest.json")
    content = json.loads(path.read_text())
    file = content["input"]["files"][0]
    cases = [(content, key) for key in content]
    cases += [(file, key) for key in ("name", "size", "rows", "fingerprint")]
    cases += [(content["input"], key) for key in ("schema", "files", "commit")]
    read = ("prompt.", "sampling.", "shard.", "input.limit", "model.dtype", "output.logprobs")
    cases += [(content["pinned"], key) for key in content["pinned"] if key.startswith(read)]
    for owner, key in cases:
        original = owner.pop(key)
        damaged = [] if key in (*ADDED_KEYS, "origin") else [json.dumps(content)]
        owner[key] = [[-1]]
        damaged.append(json.dumps(content))
        owner[key] = original
        for text in damaged:
            with pytest.raises(BatchspecError, match="is damaged"):
                Manifest.from_json(text.encode(), key)
    path.write_text(damaged[0])
    assert "manifest.json is damaged" in jobs.main(*STATUS, status=2)


@pytest.mark.parametrize("number", [errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP])
def test_a_filesystem_without_links_between_folders_is_refused_at_once(jobs, monkeypatch, number):
    link = os.link

    def within_one_folder(source, target):
        if Path(source).parent != Path(target).parent:
            raise OSError(number, os.strerror(number))
        link(source, target)

    monkeypatch.setattr(os, "link", within_one_folder)
    monkeypatch.delattr(Runtime, "__init__")
    assert "hard links from one folder to another" in jobs.run("output.dir=a/b", status=2)
    assert os.listdir() == ["in.parquet"]


@pytest.mark.parametrize("name", ["final.arrow", "final.CSV", "final.jsonl.gz"])
def test_an_export_is_not_written_under_another_formats_name(jobs, name):
    shutil.copytree(RELEASED / "finished", "out")
    printed = jobs.main("job=export", "output.dir=out", f"export.path={name}", status=2)
    assert "the export is plain JSONL" in printed
    assert not Path(name).exists()


def test_kept_rows_are_read_one_row_group_at_a_time(jobs, monkeypatch):
    monkeypatch.setattr("batchspec.output.writer._BUFFER_BYTES", 1)
    monkeypatch.setattr("batchspec.output.writer._ROW_GROUP_BYTES", 1)
    jobs.run(*JOB)
    folder = OutputFolder(Path("out"))
    plan = folder.manifest().input
    earlier = EarlierJob(folder, None, plan, OutputColumns(plan.schema, False, False).schema)
    tables = list(earlier.reusable_rows(Ledger(range(3), 1), ()))
    assert [len(table) for table in tables] == [1, 1, 1]
