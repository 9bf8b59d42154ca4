import pytest

from running import Jobs


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in ("SLURM_ARRAY_TASK_ID", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def jobs(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Jobs(tiny, capsys)
