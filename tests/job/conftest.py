from copy import deepcopy

import pytest

from batchspec.config import compose
from running import Jobs


@pytest.fixture(scope="session", autouse=True)
def hydra_reads_each_choice_of_groups_once():
    """Composing the packaged defaults is a third of a tiny job, and the tests run hundreds."""
    read, configs = compose.compose, {}

    def remembering(name, groups):
        if (key := (name, *groups)) not in configs:
            configs[key] = read(name, groups)
        return deepcopy(configs[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "compose", remembering)
        yield


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in ("SLURM_ARRAY_TASK_ID", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def jobs(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Jobs(tiny, capsys)
