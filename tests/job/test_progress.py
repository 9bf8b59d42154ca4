import logging
from types import SimpleNamespace

import pytest

from batchspec.core.completion import Record
from batchspec.job import progress


@pytest.mark.parametrize(
    ("finished", "generated", "running", "ending"),
    [
        (10, 1000, 0, "errors, 0:16:30 left"),  # 990 rows at one a second
        (10, 2000, 20, "errors, 0:08:10 left"),  # The running rows hold ten rows' worth.
        (1, 2000, 20, "errors"),  # It is too early to tell.
        (10, 9000, 0, "errors, 0:16:30 left"),  # Cancelled calls wrote the other tokens.
    ],
)
def test_the_time_left_counts_the_running_rows(
    monkeypatch, caplog, finished, generated, running, ending
):
    clock = SimpleNamespace(monotonic=iter([0.0, 10.0]).__next__)
    monkeypatch.setattr(progress, "time", clock)
    row = Record(row_index=0, sample_index=0, finish_reason="stop", total_tokens=100)
    meter = progress.Meter(done_before=500, total=1500)
    with caplog.at_level(logging.INFO, progress.log.name):
        meter.update([row] * finished, generated, running)
    assert caplog.messages[-1].endswith(ending)
