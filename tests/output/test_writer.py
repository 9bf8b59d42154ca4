"""What the part writer counts, and the bounds on what it holds in memory."""

from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.core.completion import Completion, FinishReason
from batchspec.output import writer
from batchspec.output.counts import REASON_COUNTS
from batchspec.output.folder import OutputFolder, read_footer
from batchspec.output.schema import InputRow, OutputColumns


def test_over_two_gigabytes_of_strings_are_flushed_by_size(tmp_path):
    folder, row = OutputFolder(tmp_path), pa.record_batch({"document": ["x" * 10**6]})
    folder.create()
    with writer.PartWriter(folder, OutputColumns(row.schema, False, False), 0, 0, 300, {}) as parts:
        for index in range(2200):
            completion = Completion(row_index=index, sample_index=0, text="", finish_reason="stop")
            parts.add(InputRow(row, row.nbytes, 0), completion)
        parts.commit()
    footers = [pq.read_metadata(part) for part in folder.parts()]
    groups = [f.row_group(i).num_rows for f in footers for i in range(f.num_row_groups)]
    assert (len(footers), sum(groups)) == (3, 2200)
    assert max(groups) < 40


@pytest.mark.parametrize(
    "logprobs",
    [
        {"logprobs": [0.0] * 500},
        {"prompt_logprobs": [0.0] * 500},
        {"top_token_ids": [[0] * 5] * 50, "top_logprobs": [[0.0] * 5] * 50},
    ],
)
def test_logprobs_count_towards_the_rows_that_the_writer_buffers(tmp_path, monkeypatch, logprobs):
    monkeypatch.setattr(writer, "_BUFFER_BYTES", 8 * 500 * 3)
    row, tables = pa.record_batch({"id": [0]}), []
    columns = OutputColumns(row.schema, False, False)
    parts = writer.PartWriter(OutputFolder(tmp_path), columns, 0, 0, 300, {})
    monkeypatch.setattr(parts, "add_table", tables.append)
    for index in range(7):
        completion = Completion(row_index=index, sample_index=0, finish_reason="stop", **logprobs)
        parts.add(InputRow(row, 0, 0), completion)
    assert [len(table) for table in tables] == [3, 3]


def test_a_footer_counts_every_finish_reason_but_stop_over_all_row_groups(tmp_path, monkeypatch):
    assert {"stop", *REASON_COUNTS} == set(get_args(FinishReason))
    monkeypatch.setattr(writer, "_BUFFER_ROWS", 3)
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    folder, row = OutputFolder(tmp_path), pa.record_batch({"error": ["an input's own column"]})
    folder.create()
    with writer.PartWriter(folder, OutputColumns(row.schema, False, False), 0, 0, 300, {}) as parts:
        for index, reason in enumerate(
            ["stop"] + ["error"] * 2 + ["length"] * 3 + ["rejected"] * 4
        ):
            outcome = {"error": "bad_row: why"} if reason == "error" else {"token_ids": [5, 6]}
            completion = Completion(
                row_index=index, sample_index=0, finish_reason=reason, **outcome
            )
            parts.add(InputRow(row, 0, 0), completion)
        parts.commit()
    footer = read_footer(pq.ParquetFile(*folder.parts()))
    counts = {"rows": 10, "errors": 2, "capped": 3, "rejected": 4, "completion_tokens": 16}
    assert counts.items() <= footer.items()
