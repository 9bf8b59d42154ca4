"""What `input.path` can name, and how its files are planned, checked and read."""

import gzip
import os
import random
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.inputs.files import source as files
from batchspec.inputs.files import spans
from batchspec.inputs.formats.json import Json
from input_files import chunks_of, json_lines, prompts_of, refusal, rows_of, source_of, write
from running import read_rows, write_prompts
from servers import DROP, FileServer

needs_http = pytest.mark.skipif(not find_spec("aiohttp"), reason="needs fsspec[http]")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(*prompts):
    return json_lines({"prompt": prompt} for prompt in prompts)


def everything(start, stop):
    return True


def test_a_folder_is_read_in_name_order_without_its_side_files():
    write("in/b/1.jsonl", lines("c") + "oops")
    write("in/a.ndjson", lines("a"))
    write("in/b.jsonl.gz", gzip.compress(lines("b").encode()))
    write("in/empty.jsonl", "")
    for side in ("README.md", "README.txt", "dataset_info.json", "metadata.jsonl", "_SUCCESS"):
        write(f"in/{side}", lines("side"))
    write("in/.cache/old.jsonl", lines("hidden"))
    write("elsewhere.jsonl", lines("linked"))
    os.symlink("../elsewhere.jsonl", "in/c.jsonl")
    a, b, c, fault, linked = prompts_of("in")
    assert (a, b, c, linked) == ("a", "b", "c", "linked")
    assert fault.startswith("bad_row: line 2: ") and fault.endswith("(in b/1.jsonl)")
    assert prompts_of("in/") == prompts_of("in/**") == prompts_of("in")
    assert prompts_of("in/*") == ["a", "b", "linked"]
    assert prompts_of("in/metadata.jsonl") == prompts_of("i*/metadata.jsonl") == ["side"]
    assert prompts_of("in/.c*/*") == ["hidden"]


def test_rows_behind_a_link_to_a_folder_are_not_lost_silently():
    write("in/a.jsonl", lines("a"))
    write("more/notes.md", "")
    os.symlink("../more", "in/more")
    assert prompts_of("in") == ["a"]
    write("more/b.jsonl", lines("b"))
    assert "in/more is a link to a folder" in refusal("in")
    assert prompts_of("in/*.jsonl") == ["a"]


def test_a_folder_of_several_formats_needs_a_choice():
    write("in/a.jsonl", lines("a"))
    write("in/b.csv", "prompt\nb\n")
    assert "mixes formats" in (message := refusal("in")) and "input.format=csv" in message
    assert prompts_of("in", format="csv") == prompts_of("in/*.csv") == ["b"]


def test_a_file_that_is_not_data_does_not_join_the_others():
    write("in/a.json", lines("a"))
    write("in/summary.json", '{"rows": 1}')
    assert "summary.json has the columns ['rows']" in refusal("in")


def test_a_path_that_names_nothing_is_refused():
    write("in/notes.md", "")
    assert "no such file or folder" in refusal("missing.jsonl")
    assert "names no input file" in refusal("in")
    assert "names no input file" in refusal("in/*.csv")
    assert "nowhere" in refusal("nowhere://a.csv")
    assert prompts_of(write("[draft] a.txt", "a")) == ["a"]


@pytest.mark.parametrize("output", ["in/out", "in", ".", "link/out"])
@pytest.mark.parametrize("path", ["in", "in/**"])
def test_the_jobs_own_output_is_never_input(path, output):
    write("in/a.jsonl", lines("a"))
    os.symlink("in", "link")
    plan = source_of(path, output=output).plan()
    write_prompts(f"{output}/data/part-00000-000000.parquet")
    for name in ("manifest.json", "stream_end.json", "logs/a.txt", "staging/a.jsonl"):
        write(f"{output}/{name}", "{}")
    for name in ("drafter/1/claim.json", "export/data/train-00000-of-00001.jsonl"):
        write(f"{output}/{name}", "{}")
    assert source_of(path, output=output).differences(plan, range(1)) == []
    assert source_of(path, output=output).plan() == plan


def test_an_output_folder_is_input_to_the_next_job(jobs):
    write_prompts("in/a.parquet", count=3)
    jobs.run("input.path=in", "output.dir=in/first")
    jobs.run("input.path=in/first", "prompt.template='{{ prompt }}{{ completion }}'")
    assert sorted(row["input_row_index"] for row in read_rows()) == [0, 1, 2]
    assert "another job's output" in refusal("in")


def test_files_with_different_columns_are_unified():
    Path("in").mkdir()
    first = {"prompt": pa.array(["a"]).dictionary_encode(), "n": [None], "meta": [{"x": 1}]}
    second = {"extra": [True], "Prompt": ["b"], "n": [2], "meta": [{"y": "z"}]}
    pq.write_table(pa.table(first), "in/0.parquet")
    pq.write_table(pa.table(second), "in/1.parquet")
    assert rows_of("in") == [
        {"prompt": "a", "n": None, "meta": {"x": 1, "y": None}, "extra": None},
        {"prompt": "b", "n": 2, "meta": {"x": None, "y": "z"}, "extra": True},
    ]
    pq.write_table(pa.table({"prompt": ["c"], "n": ["three"]}), "in/2.parquet")
    assert "2.parquet disagrees" in refusal("in")
    write("csv/0.csv", "id,prompt\n1,a\n")
    write("csv/1.csv", "PROMPT;note\nb;c\n")
    assert [[*row.values()] for row in rows_of("csv")] == [["1", "a", None], [None, "b", "c"]]


def test_a_column_that_parquet_cannot_hold_is_refused_at_the_start():
    table = pa.table({"prompt": ["a"], "empty": [{}]})
    with pa.ipc.new_stream("a.arrow", table.schema) as file:
        file.write_table(table)
    assert "cannot be written to Parquet" in refusal("a.arrow")


def test_a_shard_reads_only_its_own_row_groups(monkeypatch):
    for index in range(3):
        write_prompts(f"in/{index}.parquet", count=1000, first=1000 * index, row_group_size=100)
    groups, read = [], pq.ParquetFile.iter_batches

    def record(file, rows, row_groups, **options):
        groups.extend(row_groups)
        return read(file, rows, row_groups, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", record)
    _, chunks = chunks_of("in", rows=range(1950, 2150))
    assert groups == [9, 0, 1]
    found = {c.start + i: n for c in chunks for i, n in enumerate(c.batch["id"].to_pylist())}
    assert all(found[row] == row for row in range(1950, 2150))


def test_any_edit_is_a_difference_and_a_file_is_hashed_once_a_run(monkeypatch):
    text = lines(*[f"{i:0999}" for i in range(3000)])
    write("in/a.jsonl", text)
    write("in/b.jsonl", lines("b"))
    plan, hashed, fingerprint = source_of("in").plan(), [], Json.fingerprint
    monkeypatch.setattr(Json, "fingerprint", lambda *a: hashed.append(1) or fingerprint(*a))
    source = source_of("in")
    assert source.differences(plan, range(3001)) == []
    assert sum(len(chunk.batch) for chunk in source.read(plan, everything)) == 3001
    assert len(hashed) == 2

    write("in/a.jsonl", text.replace("01234", "04321"))
    assert source_of("in").differences(plan, range(9)) == ["the input file a.jsonl has changed"]
    with pytest.raises(BatchspecError, match="has changed since"):
        list(source.read(plan, everything))
    os.rename("in/b.jsonl", "in/c.jsonl")
    assert source_of("in").differences(plan, range(0)) == [
        "the input file b.jsonl is gone",
        "the input file c.jsonl is new",
    ]


def write_large_parquet(**options):
    """Writes 3 MB in 10 row groups, and returns a function that edits one row in place."""
    prompts = [random.Random(i).randbytes(500).hex() for i in range(3000)]
    table = pa.table({"prompt": prompts})
    pq.write_table(table, "a.parquet", row_group_size=300, compression="none", **options)

    def edit(row, keep_mtime):
        status, old = os.stat("a.parquet"), prompts[row].encode()
        write("a.parquet", Path("a.parquet").read_bytes().replace(old, old[::-1]))
        os.utime("a.parquet", ns=(0, status.st_mtime_ns + (not keep_mtime)))

    return edit


@pytest.mark.parametrize("keep_mtime", [True, False])
def test_an_edit_within_a_large_parquet_file_is_a_difference(keep_mtime, monkeypatch):
    monkeypatch.setattr(spans, "_SPAN_BYTES", 500_000)
    edit, changed = write_large_parquet(), ["the input file a.parquet has changed"]
    plan, _ = chunks_of("a.parquet")
    source = source_of("a.parquet")
    assert source.differences(plan, range(3000)) == []
    edit(1600, keep_mtime)
    assert source_of("a.parquet").differences(plan, range(1500, 3000)) == changed
    assert source_of("a.parquet").differences(plan, range(1000)) == ([] if keep_mtime else changed)
    assert "content of a.parquet differs" in plan.difference(source_of("a.parquet").plan())
    with pytest.raises(BatchspecError, match="has changed since"):
        for chunk in source.read(plan, everything):
            assert chunk.start + len(chunk.batch) <= 1600


def test_planning_hashes_a_bounded_amount_of_parquet(monkeypatch, caplog):
    edit = write_large_parquet(write_page_checksum=True)
    (limited,) = source_of("a.parquet", limit=301).plan().files
    assert sum(span.rows for span in limited.spans) == 600
    monkeypatch.setattr(files, "MAX_HASHED_BYTES", 10**6)
    plan = source_of("a.parquet").plan()
    assert sum(span.rows for span in plan.files[0].spans) == 900
    edit(1600, keep_mtime=False)
    assert source_of("a.parquet").differences(plan, range(3000)) == []
    assert "too large to be checked" in caplog.text
    with pytest.raises(BatchspecError, match="CRC"):
        list(source_of("a.parquet").read(plan, everything))


def test_an_edit_during_a_run_stops_it():
    source = source_of(write("a.txt", "old\n" * 100_000))
    chunks = source.read(source.plan(), everything)
    next(chunks)
    write("a.txt", "newer\n" * 100_000)
    with pytest.raises(Incomplete, match="changed"):
        next(chunks)


def test_save_to_disk_folders():
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": [{"role": "user", "content": str(i)}], "ids": [i]} for i in range(700)]
    train = datasets.Dataset.from_list(rows)
    train.save_to_disk("one", num_shards=2)
    train.map(lambda row: {"stale": 1})
    datasets.DatasetDict(train=train, test=train.select([5, 3])).save_to_disk("both")
    write("one/cache-0123.arrow", Path("both/test/data-00000-of-00001.arrow").read_bytes())
    assert rows_of("one") == rows_of(dataset="one") == rows_of("both/train") == rows
    assert rows_of("both", split="test") == [rows[5], rows[3]]
    assert "set input.split to one of ['train', 'test']" in refusal("both")
    assert "input.split applies only" in refusal("one", split="train")


def test_a_path_needs_neither_datasets_nor_torch():
    program = (
        "import sys, input_files; assert input_files.prompts_of('a.txt') == ['a']; "
        "assert not {'datasets', 'torch'} & sys.modules.keys()"
    )
    write("a.txt", "a")
    path = [str(Path(__file__).parents[1] / "support"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


def test_file_and_memory_urls(tmp_path):
    write_prompts("in/a.parquet", count=2)
    assert prompts_of(f"file://{tmp_path}/in") == ["row 0", "row 1"]
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/{name}.jsonl": lines(name).encode() for name in "ba"})
    memory.pipe(f"{root}-other/a.parquet", Path("in/a.parquet").read_bytes())
    assert prompts_of(root) == prompts_of(f"{root}/*.jsonl") == ["a", "b"]
    assert prompts_of(f"{root}-other/a.parquet") == ["row 0", "row 1"]


@pytest.fixture
def server():
    with closing(FileServer()) as server:
        yield server


@needs_http
def test_http_urls(server):
    write_prompts(count=2)
    server.files["/a.parquet"] = Path("in.parquet").read_bytes()
    server.files["/a.jsonl.gz"] = gzip.compress(lines("a", "b").encode())
    assert prompts_of(f"{server.url}/a.parquet") == ["row 0", "row 1"]
    server.ranges = False
    assert prompts_of(f"{server.url}/a.jsonl.gz?signature=1") == ["a", "b"]
    server.files["/a.txt.zst"] = pa.compress(b"a\nb\n", "zstd", asbytes=True)
    assert prompts_of(f"{server.url}/a.txt.zst") == ["a", "b"]
    assert "404" in refusal(f"{server.url}/missing.csv")


@needs_http
def test_a_busy_server_is_awaited_and_one_that_is_down_leaves_the_job_incomplete(
    server, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.busy["a.txt"] = [429] * 2 + [DROP] * 6
    server.files["/a.txt"] = b"a\n"
    source = source_of(f"{server.url}/a.txt")
    plan = source.plan()
    server.busy["a.txt"] = [503] * 99
    with pytest.raises(Incomplete, match="503"):
        list(source.read(plan, everything))
    server.close()
    with pytest.raises(Incomplete):
        source_of(f"{server.url}/a.txt")


def test_a_url_without_its_client_names_the_package():
    fsspec.register_implementation("clientless", "absent.FileSystem", True, "install absent-fs")
    assert "install absent-fs" in refusal("clientless://bucket/a.txt")
