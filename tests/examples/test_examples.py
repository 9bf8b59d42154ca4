"""The scripts in jobs/ give the text of one plain call, however they batch the rows."""

import os
import runpy
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import Engine, Sampling
from tiny_models import DEVICE

JOBS = Path(__file__).parents[2] / "jobs"
PROMPTS = ["same"] * 6 + [None, "other"]  # the first batches have no error
SMALL = ["--max-tokens=8", "--kv-cache-tokens=512"]

IN_LOCAL_RAY = """
import runpy, sys, ray
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
assert ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def expected(tiny):
    sampling = Sampling(temperature=0.8, max_tokens=8)
    completions = Engine(tiny, kv_cache_tokens=512).generate(PROMPTS, sampling)
    assert len({c.text for c in completions}) == len(PROMPTS)
    return [
        {"id": i, "prompt": prompt}
        | {"completion": c.text, "finish_reason": c.finish_reason, "error": c.error}
        for i, (prompt, c) in enumerate(zip(PROMPTS, completions, strict=True))
    ]


@pytest.fixture
def rows():
    return pa.table({"id": range(len(PROMPTS)), "prompt": PROMPTS})


@pytest.mark.parametrize("batch_size", [3, 100])
def test_datasets_map(tiny, rows, expected, tmp_path, monkeypatch, batch_size):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    pq.write_table(rows, "in.parquet")
    arguments = [str(tiny), "in.parquet", "out.parquet", f"--batch-size={batch_size}", *SMALL]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    runpy.run_path(str(JOBS / "datasets_map.py"), run_name="__main__")
    assert pq.read_table("out.parquet").to_pylist() == expected


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_ray_map_batches(tiny, rows, expected, tmp_path):
    pq.write_table(rows.take([5, 2, 0, 7, 1, 4, 3, 6]), tmp_path / "in.parquet")
    # Without this file Ray asks the clouds' metadata addresses, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    command = [sys.executable, "-c", IN_LOCAL_RAY, JOBS / "ray_map_batches.py", tiny]
    command += ["in.parquet", "out", "--batch-size=3", f"--device={DEVICE}", *SMALL]
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        env = os.environ | {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: loopback, and no probe
            # Other tests share the machine: Ray must neither kill its workers nor starve them.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
        }
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr
    assert pq.read_table(tmp_path / "out").sort_by("id").to_pylist() == expected
