"""A job whose folder is in a bucket, on a real S3 server."""

import json
from pathlib import Path

import pytest

from running import texts, write_prompts

JOB = ["sampling.n=2", "engine.max_requests=2", "drafter=none", "sampling.max_tokens=3"]


@pytest.fixture
def out(bucket):
    return f"output.dir={bucket.url}/out"


@pytest.fixture
def expected(jobs):
    write_prompts(count=3)
    jobs.run(*JOB, "output.dir=expected")
    return texts("expected")


def test_every_command_reads_a_job_in_a_bucket(jobs, bucket, out, expected):
    shards = [*JOB, f"{out}/", "shard.count=2"]
    jobs.run(*shards, "shard.index=1", "output.flush_seconds=0")
    assert "--array=0" in jobs.main("job=status", out, status=75)
    assert f"complete in {bucket.url}/out/data" in jobs.run(*shards, "shard.index=0")
    assert "already complete" in jobs.run(*shards, "shard.index=0")
    assert bucket.texts() == expected
    assert "| Rows | 6 |" in bucket.read("out/README.md").decode()
    first, _ = bucket.names("out/logs")
    assert "shard 0 of 2: 2 rows, 0 errors" in bucket.read(f"out/logs/{first}").decode()

    parts = len(bucket.names("out/data"))
    assert f"{parts} of {parts} parts match" in jobs.main("job=status", out, "status.verify=true")
    assert f"{bucket.url}/out/report.html" in jobs.main("job=report", out)
    assert b"row 2" in bucket.read("out/report.html")
    for _ in range(2):
        jobs.main("job=export", out)
    lines = bucket.read("out/openai_output.jsonl").splitlines()
    choices = [c for line in lines for c in json.loads(line)["response"]["body"]["choices"]]
    assert [c.get("text") or c["message"]["content"] for c in choices] == [t for *_, t in expected]
    assert bucket.names("out/staging") == []
    assert {path.name for path in Path().iterdir()} == {"in.parquet", "expected"}
