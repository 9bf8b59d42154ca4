"""The bounds on what the part writer holds in memory."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.core.completion import Completion
from batchspec.output import writer
from batchspec.output.folder import OutputFolder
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
