"""Where an export goes, what it may replace, and what an interruption leaves."""

import io
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.output.export import destination, sort
from exports import EXPORT, read_export, snapshot
from hub_uploads import UploadHub

PARQUET = (*EXPORT, "export.format=parquet")
FINAL, SPLIT = (*PARQUET, "export.path=final"), "export.file_size=8KB"


def parquet_rows(files):
    names = sorted(name for name in files if name.endswith(".parquet"))
    return pa.concat_tables(pq.read_table(io.BytesIO(files[name])) for name in names)


def test_an_earlier_export_is_replaced_whole_and_other_files_stay(jobs, rows):
    Path("final").mkdir()
    Path("final/LICENSE").write_text("mine")
    for settings in ([SPLIT], ["export.format=jsonl"], ["export.where=id < 3"]):
        jobs.main(*FINAL, *settings)
    assert read_export("final").equals(rows[:6])
    assert Path("final/LICENSE").read_text() == "mine"
    for settings in ([], ["export.where=id < 3"]):
        jobs.main(*EXPORT, "export.path=one.parquet", *settings)
    assert pq.read_table("one.parquet").equals(rows[:6])


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "data/mine.csv",
        "data/mine/a.csv",
        "data/train-00000-of-00001.parquet",
        ".batchspec-export.json",
    ],
)
def test_a_file_that_someone_added_or_edited_stops_an_export(jobs, rows, name):
    jobs.main(*FINAL)
    Path("final", name).parent.mkdir(exist_ok=True)
    with Path("final", name).open("a") as file:
        file.write("mine")
    before = snapshot()
    assert "which no export wrote" in jobs.main(*FINAL, status=2)
    assert snapshot() == before


def test_nothing_else_is_ever_replaced(jobs, rows):
    jobs.main(*EXPORT, "export.path=edited.parquet")
    pq.write_table(pq.read_table("edited.parquet")[:5], "edited.parquet")
    Path("mine.jsonl").write_text('{"id": 1}\n')
    Path("mine.parquet").write_text("damaged")
    Path("link.parquet").symlink_to("gone")
    Path("notes").write_text("mine")
    before = snapshot()
    for path in (
        "edited.parquet",
        "mine.parquet",
        "link.parquet",
        "notes",
        "out",
        "out/data",
        "out/data/x",
        "a/b",
    ):
        assert "export.path" in jobs.main(*PARQUET, f"export.path={path}", status=2)
    assert "carry no mark" in jobs.main(
        *EXPORT, "export.format=jsonl", "export.path=mine.jsonl", status=2
    )
    assert snapshot() == before


def test_a_signal_leaves_the_earlier_export_and_no_temporary_file(jobs, rows, monkeypatch):
    jobs.main(*FINAL)
    before = snapshot()

    def interrupted_as_duckdb_is(_):
        try:
            signal.raise_signal(signal.SIGTERM)
        except Exception:
            raise RuntimeError("Query interrupted") from None

    monkeypatch.setattr(sort, "_decode", interrupted_as_duckdb_is)
    for path in ("final", "new", "new.parquet"):
        assert "stopped by SIGTERM" in jobs.main(*PARQUET, f"export.path={path}", status=75)
    assert snapshot() == before


def test_a_kill_at_any_step_leaves_nothing_that_loads_short(jobs, rows, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    replace = destination.replace_durably

    class Killed(BaseException):
        pass

    for steps in count():
        jobs.main(*FINAL, "export.where=id < 3")  # This follows the last kill, and mends it.
        assert read_export("final").equals(rows[:6]) and len(os.listdir("final")) == 3
        done = []

        def dying(*paths, steps=steps, done=done):
            if len(done) == steps:
                raise Killed
            done.append(replace(*paths))

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(destination, "replace_durably", dying)
            patch.setattr("tempfile.TemporaryDirectory._rmtree", lambda *_, **__: None)
            jobs.main(*FINAL, "export.file_size=12KB")
            break
        assert all(path.parent.name == "data" for path in Path("final").rglob("*.parquet"))
        if steps < 2:
            assert read_export("final").equals(rows[:6])
        else:
            with pytest.raises(FileNotFoundError, match="the-export-was-interrupted"):
                datasets.load_dataset("final", cache_dir=str(tmp_path / "cache"))
    assert steps > 4 and read_export("final").equals(rows)


def test_an_fsspec_url(jobs, rows, tmp_path):
    fs, root = fsspec.url_to_fs(url := f"memory://{tmp_path.name}/final")
    for settings in ([], [SPLIT]):
        jobs.main(*PARQUET, f"export.path={url}", *settings)
    assert parquet_rows(fs.cat(fs.find(root))).equals(rows)
    assert len(fs.ls(root)) == 3
    jobs.main(*EXPORT, f"export.path=file://{tmp_path}/one.parquet")
    assert pq.read_table("one.parquet").equals(rows)
    assert "Protocol not known" in jobs.main(*PARQUET, "export.path=nope://a/b", status=2)


def test_a_bucket_as_the_target_and_as_the_job(jobs, rows, bucket):
    def exported(folder):
        return parquet_rows({n: bucket.read(f"{folder}/{n}") for n in bucket.names(folder)})

    for settings in ([SPLIT], ["export.where=id < 3"]):
        jobs.main(*PARQUET, f"export.path={bucket.url}/final", *settings)
    assert exported("final").equals(rows[:6]) and len(bucket.names()) == 3
    for _ in range(2):
        jobs.main(*EXPORT, f"export.path={bucket.url}/one/r.parquet")
    assert exported("one").equals(rows)

    bucket.fs.put("out", f"{bucket.url}/job", recursive=True)
    remote = (*PARQUET, f"output.dir={bucket.url}/job")
    jobs.main(*remote, SPLIT)
    assert exported("job/export").equals(rows)
    bucket.write("mine.parquet", b"mine")
    before = bucket.names()
    for path in ("/job", "/job/data/r.parquet", "/mine.parquet", "-missing/final"):
        jobs.main(*remote, f"export.path={bucket.url}{path}", status=2)
    assert bucket.names() == before and not bucket.fs.exists(f"{bucket.url}-missing")


def test_a_hub_dataset_gets_one_commit_through_the_real_client(rows):
    with closing(UploadHub()) as hub:
        environment = {
            k: v for k, v in os.environ.items() if not re.match("HF_|.*_PROXY", k.upper())
        }
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": "cache", "HF_TOKEN": "dummy"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

        def export(*settings, status=0):
            """A process of its own, since the Hub's client reads its settings on import."""
            arguments = [*EXPORT, "export.path=hf://datasets/org/set", *settings]
            command = [sys.executable, "-m", "batchspec", *arguments]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == status, done.stderr
            return done.stderr

        export(SPLIT)
        assert hub.created == {
            "name": "set",
            "organization": "org",
            "type": "dataset",
            "visibility": "private",
        }
        assert len(hub.commits) == 2 and parquet_rows(hub.files).equals(rows)
        export("export.where=id < 3")
        assert len(hub.commits) == 3 and parquet_rows(hub.files).equals(rows[:6])
        assert b"| Rows | 6 |" in hub.files["README.md"] and ".gitattributes" in hub.files

        hub.before_commit = lambda: hub.commits.append(hub.files | {"README.md": b"mine"})
        assert "A commit has happened since" in export(status=2)
        assert "README.md, which no export wrote" in export(status=2)
        assert len(hub.commits) == 4
