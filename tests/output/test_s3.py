"""A job whose folder is in a bucket, on a real S3 server."""

import io
import json
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tenacity

import faults
from batchspec.config.compose import compose_settings
from batchspec.config.job import job_config
from batchspec.engine.runtime import Runtime
from batchspec.job import logs
from batchspec.job.launch.plan import prepare_launch
from batchspec.output.folder import OutputFolder
from batchspec.output.stores.location import locate
from buckets import Proxy, in_child, s3_error, use_endpoint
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


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Call it with a handler, which then stands between batchspec and the server."""
    monkeypatch.setattr(tenacity, "Retrying", partial(tenacity.Retrying, sleep=lambda _: None))
    with ExitStack() as stack:

        def start(handle):
            port = stack.enter_context(closing(Proxy(bucket.port, handle))).port
            use_endpoint(port, monkeypatch, AWS_MAX_ATTEMPTS="1")  # botocore's retries sleep.
            return port

        yield start


def is_part(request, command):
    return request.command == command and "/data/part-" in request.path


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
    assert "6 rows" in jobs.main("job=export", out, "export.format=parquet")
    (exported,) = [name for name in bucket.names("out/export") if name.endswith(".parquet")]
    table = pq.read_table(io.BytesIO(bucket.read(f"out/export/{exported}")))
    assert table["completion"].to_pylist() == [text for *_, text in expected]
    assert bucket.names("out/staging") == []
    assert {path.name for path in Path().iterdir()} == {"in.parquet", "expected"}


def test_chains_continuations_and_training_read_a_bucket(jobs, bucket, out, expected):
    bucket.write("b.parquet", Path("in.parquet").read_bytes())
    # The output lies inside the input's folder, and is no part of the input.
    first = [*JOB, f"input.path={bucket.url}", out, "shard.count=2"]
    second = ["drafter=none", "prompt.template='{{ completion }}.'", "sampling.max_tokens=2"]
    jobs.run(*first, "shard.index=0")
    printed = jobs.run(*second, f"input.path={bucket.url}/out", status=75)
    assert f"{bucket.url}/out, which is unfinished: it has 2 of 6 rows" in printed
    jobs.run(*first, "shard.index=1")
    jobs.run(*second, "input.path=expected")
    jobs.run(*second, f"input.path={bucket.url}/out", f"{out}-second")
    assert bucket.texts("out-second") == texts()

    write_prompts("a.parquet", count=2, first=3)
    grown = ["input.path=*.parquet", f"output.keep_from={bucket.url}/out", "output.redo=[]"]
    assert "4 rows, 0 errors" in jobs.run(*JOB, *grown, f"{out}-grown")
    assert bucket.texts("out-grown")[:6] == expected
    assert "must be another folder" in jobs.run(*JOB, *grown, f"{out}//", status=2)

    training = ["job=train_drafter", "drafter=glide", "train.minutes=0.001", "output.dir=head"]
    assert "the head is in" in jobs.main(*training, f"input.path={bucket.url}/out-grown")


@pytest.mark.parametrize(
    ("target", "arrives"),
    [
        ("probe-", True),
        ("manifest.json", True),
        ("000001.parquet", False),
        ("000001.parquet", True),
    ],
)
def test_a_kill_before_or_after_a_write_loses_and_repeats_nothing(
    jobs, bucket, out, expected, target, arrives
):
    def kill(request, forward):
        if request.command != "PUT" or target not in request.path or task.exitcode:
            return forward()
        if arrives:
            forward()
        task.kill()
        return None

    job = [*JOB, out, "output.flush_seconds=0"]
    with closing(Proxy(bucket.port, kill)) as killer:
        task = faults.start(jobs.arguments(*job), in_child, killer.port)
        assert faults.finish(task) == -9
    assert len(bucket.names("out/data")) == (1 + arrives if ".parquet" in target else 0)
    jobs.run(*job)
    assert bucket.texts() == expected
    assert "| Rows | 6 |" in bucket.read("out/README.md").decode()


def test_one_of_two_tasks_on_the_same_shard_loses(jobs, bucket, out, expected):
    arguments = jobs.arguments(*JOB, out)
    tasks = [faults.start(arguments, in_child, bucket.port, faults.meet_duplicate, n) for n in "ab"]
    assert sorted(map(faults.finish, tasks)) == [0, 75]
    assert bucket.texts() == expected
    both = b"".join(bucket.read(f"out/logs/{name}") for name in bucket.names("out/logs"))
    assert both.count(b"another task is running this shard") == 1


def test_exactly_one_of_many_simultaneous_writes_wins(bucket):
    store, together = OutputFolder(locate(bucket.url)).store, threading.Barrier(8)

    def publish(name, writer):
        (staged := store.staging / str(writer)).write_bytes(bytes([writer]) * 100_000)
        together.wait()
        return store.publish(staged, name)

    with ThreadPoolExecutor(8) as pool:
        for name in "abcde":
            won = list(pool.map(partial(publish, name), range(8)))
            assert sum(won) == 1 and bucket.read(name) == bytes([won.index(True)]) * 100_000


def test_a_job_outlasts_lost_replies_and_a_busy_store(jobs, bucket, out, expected, proxy):
    rng, seen = random.Random(0), set()

    def unreliable(request, forward):
        if (request.command, request.path) in seen:
            return forward()
        seen.add((request.command, request.path))
        if "If-None-Match" not in request.headers:
            return s3_error(*rng.choice([(500, "InternalError"), (503, "ServiceUnavailable")]))
        if "000001" in request.path:
            return s3_error(409, "ConditionalRequestConflict")
        assert forward()[0] == 200
        return None if "000000" in request.path else s3_error(504, "GatewayTimeout")

    proxy(unreliable)
    jobs.run(*JOB, out, "output.flush_seconds=0")
    assert bucket.texts() == expected and len(bucket.names("out/data")) > 2
    jobs.main("job=status", out, "status.verify=true")


def test_a_failed_write_is_not_taken_for_ours_when_another_task_has_committed(bucket, proxy):
    def overtaken(request, forward):
        if not bucket.names():
            bucket.write("part", b"theirs")
            return s3_error(500, "InternalError")
        return forward()

    proxy(overtaken)
    store = OutputFolder(locate(bucket.url)).store
    (staged := store.staging / "part").write_bytes(b"ours")
    assert not store.publish(staged, "part")
    assert bucket.read("part") == b"theirs"


@pytest.mark.parametrize(
    ("error", "status"), [((503, "ServiceUnavailable"), 75), ((403, "AccessDenied"), 2)]
)
def test_a_failing_store_is_not_taken_for_a_damaged_part(jobs, bucket, out, proxy, error, status):
    write_prompts(count=1)
    jobs.run(*JOB, out)
    proxy(lambda request, forward: s3_error(*error) if is_part(request, "GET") else forward())
    printed = jobs.main("job=status", out, status=status)
    assert error[1] in printed and "000000.parquet" in printed and "damaged" not in printed


def test_a_large_part_is_read_in_ranges_and_its_damage_is_named(
    jobs, bucket, out, proxy, monkeypatch
):
    monkeypatch.setattr("batchspec.output.stores.s3_path._READ_AHEAD_BYTES", 100)
    write_prompts(count=1)
    jobs.run(*JOB, out)
    bucket.fs.call_s3("put_object", Bucket=bucket.url[5:], Key="out/data/")  # a console's "folder"
    assert "1 of 1 parts match" in jobs.main("job=status", out, "status.verify=true")
    part = "out/data/part-00000-000000.parquet"
    whole = bucket.read(part)
    for damaged in (b"", whole[:-9], whole[:40] + b"?" + whole[41:]):
        bucket.write(part, damaged)
        assert f"{part} is damaged" in jobs.main("job=status", out, "status.verify=true", status=2)
    bucket.write(part, whole)
    proxy(lambda r, forward: s3_error(403, "ExpiredToken") if is_part(r, "GET") else forward())
    assert "damaged" not in jobs.main("job=status", out, status=2)


@pytest.mark.parametrize("store", ["ignores", "lacks", "overwrites"])
def test_a_store_without_conditional_writes_is_refused_at_the_start(
    jobs, bucket, out, proxy, monkeypatch, store
):
    def handle(request, forward):
        if "If-None-Match" not in request.headers:
            return forward()
        if store == "lacks":
            return s3_error(501, "NotImplemented")
        reply = forward() if store == "overwrites" else (200, {}, b"")
        bucket.write(request.path.split("/", 2)[2], request.body)
        return reply

    write_prompts(count=1)
    proxy(handle)
    monkeypatch.delattr(Runtime, "__init__")
    assert "does not honour conditional writes" in jobs.run(out, status=2)
    assert bucket.names() == []


def test_a_missing_bucket_and_wrong_credentials_are_named(jobs, bucket, out, monkeypatch):
    write_prompts(count=1)
    assert "bucket does not exist" in jobs.run(f"output.dir={bucket.url}-not/out", status=2)
    assert "holds no job" in jobs.main("job=status", out, status=2)
    use_endpoint(bucket.port, monkeypatch, AWS_SECRET_ACCESS_KEY="wrong")
    assert "signature" in jobs.run(out, status=2)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("output.dir=gs://bucket/out", "output.dir must be on a mounted filesystem or at s3://"),
        ("output.keep_from=hf://datasets/a/b", "not at hf://"),
        ("output.dir=s3://key:hidden@bucket/out", "must look like s3://bucket/folder"),
        ("output.dir=s3://bucket/out", "the extra batchspec[s3]"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(jobs, monkeypatch, setting, named):
    def missing(*arguments, **options):
        raise ImportError

    monkeypatch.setattr("fsspec.filesystem", missing)
    printed = jobs.run(setting, status=2)
    assert named in printed and "hidden" not in printed


def test_the_log_is_uploaded_while_a_task_runs(bucket, monkeypatch):
    monkeypatch.setattr(logs, "_UPLOAD_SECONDS", 0.01)
    logs.log_to_terminal()
    logs.log_to_folder(locate(bucket.url), "shard")
    logging.getLogger("batchspec").info("still running")
    faults.wait_for(bucket.names)
    assert b"still running" in bucket.read(*bucket.names())
    logs.close_log()


def test_a_launcher_starts_only_the_unfinished_shards(jobs, bucket, out, expected):
    job = [*JOB, out, "shard.count=2"]
    jobs.run(*job, "shard.index=0")
    settings = compose_settings(jobs.arguments(*job))
    launch = prepare_launch(job_config(settings), settings, None, on_gpu=False)
    assert (list(launch.commands), launch.logs) == ([1], Path("batchspec-logs/out").absolute())
    jobs.main(*launch.commands[1][3:])
    assert bucket.texts() == expected
