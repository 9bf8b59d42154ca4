import os
from copy import deepcopy

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before batchspec is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama checkpoint with a byte-level tokenizer and a chat template."""
    from tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    """A different, smaller model with the same tokenizer."""
    from tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("other"), "qwen3", seed=1, num_hidden_layers=1)


@pytest.fixture(scope="session", autouse=True)
def hydra_reads_each_choice_of_groups_once():
    """Composing the packaged defaults is a third of a tiny job, and the tests run hundreds."""
    from batchspec.config.defaults_list import SearchPath

    compose, results = SearchPath.compose, {}

    def remembering(path, choices):
        if path._folders:  # A test's own files are read every time.
            return compose(path, choices)
        if (key := (path._job, *choices)) not in results:
            results[key] = compose(path, choices)
        return deepcopy(results[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SearchPath, "compose", remembering)
        yield


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in ("SLURM_ARRAY_TASK_ID", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def jobs(tiny, tmp_path, capsys, monkeypatch):
    from running import Jobs

    monkeypatch.chdir(tmp_path)
    return Jobs(tiny, capsys)


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    from buckets import minio

    with minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """An empty bucket at `bucket.url`, on a real S3 server that every client is pointed at."""
    from buckets import Bucket, use_endpoint

    use_endpoint(s3_port, monkeypatch)
    return Bucket(s3_port)
