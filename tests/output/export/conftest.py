import pytest

from exports import shuffled_job


@pytest.fixture
def rows(jobs, tmp_path_factory, monkeypatch):
    """The ordered rows of a finished job in `out`, which spans many windows of the sort."""
    monkeypatch.setattr("batchspec.output.export.rows._WINDOW_ROWS", 4)
    return shuffled_job(jobs, tmp_path_factory)
