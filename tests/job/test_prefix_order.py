import pytest

from batchspec.core.errors import RowError
from batchspec.core.work import Work
from batchspec.job.feeding import prefix_order
from batchspec.job.feeding.prefix_order import in_prefix_order


def batches(prompts):
    return ([Work(row, (0,), prompt, None)] for row, prompt in enumerate(prompts))


def order(source):
    return (work.row_index for batch in in_prefix_order(source, lambda _: 0, 4) for work in batch)


def test_nested_prefixes_come_together_and_other_rows_keep_their_order():
    rubric, a, b = [1] * 300, [2] * 800, [3] * 800
    prompts = [rubric + a, b, rubric + b, [4] * 999, rubric + a + [9], [*b, 9], [5], RowError("x")]
    assert list(order(batches(prompts))) == [6, 7, 0, 4, 2, 1, 5, 3]
    alike = [rubric + [row] * (500 - row) for row in range(30)]
    assert list(order(batches(alike))) == list(range(30))


def test_the_window_is_bounded_and_a_failing_source_loses_no_row(monkeypatch):
    monkeypatch.setattr(prefix_order, "_FIRST_TOKENS", 600)
    monkeypatch.setattr(prefix_order, "_MOST_TOKENS", 2400)
    read, seen = [], []

    def source():
        for batch in batches([row % 3] * 300 for row in range(41)):
            read.append(batch)
            yield batch
        raise OSError

    with pytest.raises(OSError):
        for row in order(source()):
            assert len(read) - len(seen) <= (8 if seen else 2)
            seen.append(row)
    assert sorted(seen) == list(range(41)) != seen
