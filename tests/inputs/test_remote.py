"""Files on a server, over connections that drop or stay open for long."""

import gzip
import io
import random
import time
from contextlib import closing

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from batchspec.core.errors import Incomplete
from input_files import json_lines, rows_of, source_of
from servers import CUT, DROP, FileServer

aiohttp = pytest.importorskip("aiohttp")

ROWS = [{"prompt": random.Random(i).randbytes(100).hex()} for i in range(1500)]
LINES = json_lines(ROWS).encode()


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO(), row_group_size=500)
    return file.getvalue()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with closing(FileServer()) as server:
        text = "".join(f"{row['prompt']}\n" for row in ROWS).encode()
        server.files = {"/a.jsonl": LINES, "/a.txt": text, "/a.csv": b"prompt\n" + text}
        server.files |= {"/a.jsonl.gz": gzip.compress(LINES), "/a.parquet": parquet()}
        yield server


@pytest.mark.parametrize("fault", [DROP, CUT])
@pytest.mark.parametrize(
    ("name", "ranges"),
    [("a.jsonl.gz", True), ("a.csv", False), ("a.txt", True), ("a.parquet", True)],
)
def test_any_one_request_may_fail(server, name, ranges, fault):
    server.ranges = ranges
    assert rows_of(f"{server.url}/{name}") == ROWS
    for number in range(len(server.requests)):
        server.requests, server.faults = [], {number: fault}
        assert rows_of(f"{server.url}/{name}") == ROWS
        assert not server.faults


def test_a_read_goes_on_for_as_long_as_it_advances(server):
    # aiohttp discards what it has buffered when a connection drops, so each piece must be larger.
    server.files["/long.txt"], server.cut_after = (b"x" * 9999 + b"\n") * 2400, 2**21
    assert rows_of(f"{server.url}/long.txt") == [{"prompt": "x" * 9999}] * 2400
    server.ranges = False
    with pytest.raises(Incomplete, match=r"long\.txt"):
        rows_of(f"{server.url}/long.txt")


def test_only_silence_times_a_response_out(server, monkeypatch):
    timeouts, get = [], aiohttp.ClientSession.get

    def record(session, *arguments, **options):
        timeouts.append(session.timeout)
        return get(session, *arguments, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "get", record)
    assert rows_of(f"{server.url}/a.jsonl") == rows_of(f"{server.url}/a.parquet") == ROWS
    assert timeouts and all(limit.total is None and limit.sock_read for limit in timeouts)


def test_two_versions_of_a_file_are_never_joined(server):
    server.files["/long.txt"] = (b"x" * 9999 + b"\n") * 1000
    source = source_of(f"{server.url}/long.txt")
    plan = source.plan()
    server.cut_after = 6 * 2**20
    chunks = source.read(plan, lambda start, stop: True)
    next(chunks)
    server.files["/long.txt"] = server.files["/long.txt"].replace(b"x", b"y")
    with pytest.raises(Incomplete, match="changed"):
        list(chunks)


class FlakyFile(io.BytesIO):
    def read(self, size=-1):
        if next(FlakyStore.fails):
            raise ConnectionResetError("reset by peer")
        return super().read(size)


class FlakyStore(MemoryFileSystem):
    protocol = "flaky"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _open(self, path, mode="rb", **options):
        return FlakyFile(super()._open(path, mode).read())


def test_an_object_store_is_retried_within_a_read(server, tmp_path, monkeypatch):
    generator = random.Random(0)
    fails = iter(lambda: generator.random() < 0.3, None)
    monkeypatch.setattr(FlakyStore, "fails", fails, raising=False)
    fsspec.register_implementation("flaky", FlakyStore, clobber=True)
    for name, content in server.files.items():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}{name}", content)
        assert rows_of(f"flaky://{tmp_path.name}{name}") == ROWS
