import os
import re
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import faults
from batchspec import BatchspecError
from batchspec.core.options import ShardOptions
from batchspec.job.launch.environment import choose_shard, use_local_triton_cache
from batchspec.output.shards import Shard
from cards import card_counts
from running import read_rows, texts, write_prompts


def array(task, indices):
    values = {"ID": task, "MIN": min(indices), "MAX": max(indices), "COUNT": len(indices)}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("env", "recorded", "options", "expected"),
    [
        ({}, None, {}, Shard(0, 1)),
        (array(3, range(8)), None, {}, Shard(3, 8)),
        (array(7, [3, 7]), 8, {}, Shard(7, 8)),
        (array(1, [0, 1]), 8, {}, Shard(1, 8)),
        (array(4, range(0, 16, 4)), None, {"count": 16}, Shard(4, 16)),
        (array(8, range(1, 9)), None, {"count": 8, "offset": -1}, Shard(7, 8)),
        (array(5, range(1000)), 3000, {"offset": 2000}, Shard(2005, 3000)),
        (array(5, range(8)), None, {"index": 0, "count": 1}, Shard(0, 1)),
        (array(7, [3, 7]), None, {}, "does not say how many shards"),
        (array(1, range(1, 9)), None, {}, "does not say how many shards"),
        (array(0, range(0, 16, 4)), None, {}, "does not say how many shards"),
        (array(8, range(1, 9)), 8, {}, "not one of the shards 0 to 7"),
        ({}, 8, {}, "set shard.index"),
        ({}, None, {"index": 3}, "shard.count=1"),
        ({}, None, {"offset": 3}, "shard.offset applies only"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, None, {}, "several tasks"),
    ],
)
def test_the_shard_comes_from_the_array_and_the_manifest(env, recorded, options, expected):
    if isinstance(expected, Shard):
        assert choose_shard(ShardOptions(**options), recorded, env) == expected
    else:
        with pytest.raises(BatchspecError, match=expected):
            choose_shard(ShardOptions(**options), recorded, env)


def test_shards_are_balanced_and_cover_the_rows():
    for total, count in [(10, 4), (3, 8), (10**9 + 7, 100)]:
        shares = [Shard(index, count).rows(total, None) for index in range(count)]
        assert [share.start for share in shares] + [total] == [0] + [share.stop for share in shares]
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_more_shards_than_files_or_rows_and_a_limit_for_the_whole_job(jobs, monkeypatch):
    for file in range(3):
        write_prompts(f"in/{file}.parquet", count=3, first=3 * file)
    job = ["input.path=in", "input.limit=7"]
    jobs.run(*job, "output.dir=whole")

    def submit(indices):
        for task in indices:
            for name, value in array(task, indices).items():
                monkeypatch.setenv(name, value)
            jobs.run(*job)

    submit(range(8))
    assert texts() == texts("whole")
    assert len(texts()) == len(os.listdir("out/data")) == 7
    for shard in (3, 7):
        Path(f"out/data/part-0000{shard}-000000.parquet").unlink()
    assert "--array=3,7" in jobs.main("job=status", "output.dir=out", status=75)
    submit([3, 7])
    assert texts() == texts("whole")
    assert len(os.listdir("out/logs")) == 7 + 1  # the first task had no rows, but planned the job


def test_a_shard_keeps_the_last_row_of_an_earlier_part_though_it_has_no_other(jobs):
    write_prompts(count=2)
    jobs.run("output.dir=old")
    redo = ["output.keep_from=old", "output.redo=error", "sampling.seed=1"]
    jobs.run(*redo, "shard.count=2", "shard.index=1")
    assert texts() == texts("old")[1:]


def test_eight_shards_started_at_once_share_one_manifest(jobs):
    write_prompts(count=16)
    jobs.run("output.dir=whole")
    tasks = [faults.start(jobs.arguments("shard.count=8", f"shard.index={i}")) for i in range(8)]
    assert [faults.finish(task) for task in tasks] == [0] * 8
    assert texts() == texts("whole")
    assert sorted(os.listdir()) == ["in.parquet", "out", "whole"]
    assert len(os.listdir("out/logs")) == 8
    assert card_counts() == card_counts("whole") is not None


def test_status_counts_rows_and_finds_repeats_and_strangers(jobs):
    def status(code):
        return jobs.main("job=status", "output.dir=out", status=code)

    assert "holds no job" in status(2)
    pq.write_table(pa.table({"prompt": ["a", None, "c", "d", "e", "f"]}), "in.parquet")
    jobs.run("shard.count=3", "shard.index=0", "sampling.ignore_eos=true")
    printed = status(75)
    assert re.search(r"\n +0 +2 +0 +1 +1 +[\d,]+ +0:00:\d\d ago +0:00:00\n", printed)
    assert re.search(r"\n +all +2 +4 +1 +1 +[\d,]+ +0:\d\d:\d\d\n", printed)
    assert "--array=1-2" in printed
    for index in (1, 2):
        jobs.run(f"shard.index={index}", "sampling.ignore_eos=true")
    assert "Complete" in status(0)

    part = Path("out/data/part-00001-000000.parquet")
    for name, problem in [
        ("part-00001-000001.parquet", "shard 1 has 2 repeated rows"),
        ("part-00002-000001.parquet", "shard 2 has 2 rows that are not its own"),
        ("copy.parquet", "copy.parquet is not a part of this job"),
    ]:
        copy = shutil.copy(part, part.with_name(name))
        assert problem in status(2)
        os.unlink(copy)
    pq.write_table(pq.read_table(part).slice(1), part)
    assert "--array=1\n" in status(75)


def test_triton_compiles_into_a_private_node_local_folder(tmp_path):
    env = {"SLURM_TMPDIR": str(tmp_path), "SLURM_JOB_ID": "42"}
    use_local_triton_cache(env)
    cache = Path(env["TRITON_CACHE_DIR"])
    assert (cache.name, cache.parent.parent) == ("triton-42", tmp_path)
    use_local_triton_cache(chosen := {"TRITON_CACHE_DIR": "mine"})
    assert chosen == {"TRITON_CACHE_DIR": "mine"}
    cache.parent.chmod(0o777)
    with pytest.raises(BatchspecError, match="other users can write"):
        use_local_triton_cache({"SLURM_TMPDIR": str(tmp_path)})


def test_one_command_runs_a_shard_process_for_each_device(jobs):
    write_prompts()
    Path("t.jinja").write_text("${x} {{ prompt }}")
    job = ["prompt.template_file=t.jinja", "sampling.min_p=1e-5"]
    jobs.run(*job, "output.dir=whole")
    devices = ["shard.count=2"] if torch.cuda.is_available() else ["launcher.devices=[cpu,cpu]"]
    printed = jobs.run(*job, "launcher=local", *devices)
    assert "[0] shard 0 of 2: 6 rows" in printed and "[1] shard 1 of 2: 6 rows" in printed
    assert texts() == texts("whole")
    assert "already complete" in jobs.run(*job, "launcher=local", *devices)


def test_each_process_sees_one_of_the_visible_gpus(monkeypatch):
    from batchspec.config.job import LocalLauncher
    from batchspec.job.launch.local import _environments

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for devices, visible in [("auto", ["4", "GPU-ab", "6"]), (["cuda:2"], ["6"])]:
        environments = _environments(LocalLauncher(devices=devices), 1)
        assert [env["CUDA_VISIBLE_DEVICES"] for env in environments] == visible
    with pytest.raises(BatchspecError, match="sees 3 GPUs"):
        list(_environments(LocalLauncher(devices=["cuda:3"]), 1))


def test_the_local_launcher_passes_a_signal_on(jobs):
    write_prompts(count=20_000)
    job = ["launcher=local", "launcher.devices=[cpu]", "shard.count=2", "output.flush_seconds=0.2"]
    launcher = faults.start(jobs.arguments(*job, "sampling.max_tokens=100"))
    faults.wait_for(lambda: list(Path().glob("out/data/*")))
    os.kill(launcher.pid, signal.SIGTERM)
    assert faults.finish(launcher) == 75
    assert 0 < len(read_rows()) < 10_000
    assert "stopped by SIGTERM" in Path("out/logs/shard-00000.log").read_text()
    assert not Path("out/logs/shard-00001.log").exists()
