"""What pyarrow, pandas, polars, DuckDB and `datasets` write reads as they would show it."""

import csv
import datetime
import json
import random

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from batchspec.core.errors import BatchspecError
from batchspec.inputs.cells import column_values
from batchspec.inputs.columns import unstored
from input_files import chunks_of, json_lines, passthrough_of, prompts_of, refusal, rows_of, write
from running import read_rows


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_prompt(rows):
    return sorted(rows, key=lambda row: row["prompt"])


PARTITIONS = {
    "text": ["en", "a b/c=d%20+é", "", "_x"],
    "numbers": [1, -2, 0, 2**31 - 1],
    "wide": [1, 2**40, 3, 4],
    "padded": ["01", "02", "007", "10"],
    "mixed": ["1", "x", "2", "2"],
    "floats": [0.5, 1.5, 1.5, 2.0],
    "dates": [datetime.date(2024, 2, day) for day in (1, 2, 3, 29)],
    "null": [1, None, 2, None],
}


@pytest.mark.parametrize("kind", PARTITIONS)
def test_partitions_read_as_in_pyarrow(kind, caplog):
    table = pa.table({"prompt": list("abcd"), "the key": PARTITIONS[kind], "inner": list("xyxy")})
    pq.write_to_dataset(table, "in", partition_cols=["the key", "inner"])
    expected = ds.dataset("in", partitioning="hive").to_table().sort_by("prompt")
    assert passthrough_of("in").sort_by("prompt") == expected
    assert by_prompt(rows_of("in/*/*/*.parquet")) == expected.to_pylist()
    assert ("007 reads as 7" in caplog.text or "01 reads as 1" in caplog.text) == (kind == "padded")


@pytest.mark.parametrize("writer", ["polars", "parquet", "csv", "json"])
def test_partitions_that_polars_and_duckdb_write(writer):
    table = pa.table({"prompt": list("abc"), "topic": ["a/b c", None, "é"], "year": [1, 2, 1]})
    if writer == "polars":  # It keeps the columns in the files too.
        frame = pytest.importorskip("polars").from_arrow(table)
        frame.write_parquet("in", partition_by=["topic", "year"])
    else:
        copy = f"copy rows to 'in' (format {writer}, partition_by (topic, year))"
        pytest.importorskip("duckdb").connect().register("rows", table).sql(copy)
    assert by_prompt(rows_of("in")) == table.to_pylist()


def test_partitions_at_different_depths_and_in_some_files():
    write("in/a.jsonl", json_lines([{"prompt": "a", "year": 1999}]))
    write("in/year=2024/b.jsonl", json_lines([{"prompt": "b"}]))
    write("in/year=2025/other/day=3/c.jsonl", json_lines([{"prompt": "c"}]))
    rows = [[*row.values()] for row in rows_of("in")]
    assert rows == [["a", 1999, None], ["b", 2024, None], ["c", 2025, 3]]
    assert rows_of("in/year=2024") == [{"prompt": "b"}]


def test_a_key_may_start_with_an_underscore_as_in_spark():
    write("in/_day=3/a.jsonl", json_lines([{"prompt": "a"}]))
    write("in/_temporary/_day=3/b.jsonl", json_lines([{"prompt": "b"}]))
    assert rows_of("in") == [{"prompt": "a", "_day": 3}]


def test_a_partition_reaches_the_prompt_and_the_output(jobs):
    table = pa.table({"text": ["a", "b"], "language": ["de", "French"]})
    pq.write_to_dataset(table, "in", partition_cols=["language"])
    jobs.run("input.path=in", "prompt.template='{{ language }}: {{ text }}'")
    french, german = read_rows()
    assert (french["language"], german["language"]) == ("French", "de")
    assert french["prompt_tokens"] > german["prompt_tokens"]


def test_a_table_with_a_transaction_log_is_refused():
    write("in/part-0.jsonl", json_lines([{"prompt": "deleted"}]))
    write("in/_delta_log/00000000000000000000.json", "{}")
    assert "Delta Lake" in refusal("in")


def test_sparks_timestamps_keep_their_year():
    table = pa.table({"prompt": ["a"], "until": [datetime.datetime(9999, 12, 31)]})
    with pq.ParquetWriter(
        "a.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.sql.parquet.row.metadata": "{}"})
    assert rows_of("a.parquet") == table.to_pylist()


def test_a_pandas_index_is_a_column_although_only_its_bounds_are_stored():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"prompt": ["a"] * 600}, pandas.RangeIndex(10, 1210, 2, name="id"))
    frame.to_parquet("a.parquet", row_group_size=350)
    assert rows_of("a.parquet") == frame.reset_index().to_dict("records")
    pq.write_table(pq.read_table("a.parquet").slice(598), "a.parquet")
    assert rows_of("a.parquet") == [{"prompt": "a"}] * 2


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
@pytest.mark.parametrize("indent", [0, 2])
def test_pandas_json_is_read_only_as_records(name, orient, indent):
    frame = pytest.importorskip("pandas").DataFrame({"prompt": list("abc"), "n": [1, 2, 3]})
    frame.to_json(name, orient=orient, indent=indent)
    assert ('orient="records"' if name == "a.json" or not indent else "no row") in refusal(name)
    frame.to_json(name, orient="records", indent=indent)
    assert rows_of(name) == frame.to_dict("records")


@pytest.mark.parametrize(
    "table",
    [
        {"prompt": {"first": "a", "second": "b"}},
        {"prompt": ["a", "b"], "n": [1, 2]},
        {"0": "a", "1": "b"},
        {"name": "prompt", "index": [0, 1], "data": ["a", "b"]},
    ],
)
def test_one_object_that_may_be_a_table_is_a_row_only_if_the_user_says_so(table):
    assert 'orient="records"' in refusal(write("a.json", json.dumps(table)))
    assert rows_of("a.json", format="jsonl") == [table]
    assert rows_of(write("a.json", json.dumps([table]))) == [table]


@pytest.mark.parametrize("prompt", ["a", [1, 2], [{"role": "user", "content": "a"}] * 2])
def test_a_file_of_one_ordinary_row_is_read(prompt):
    assert prompts_of(write("a.json", json.dumps({"prompt": prompt}))) == [prompt]


CHATS = [
    {"prompt": [{"role": "user", "content": "a"}], "answer": "Nile", "meta": {"n": 1, "x": {}}},
    {
        "prompt": [{"role": "user", "content": "é", "name": "b"}],
        "answer": 3,
        "meta": {"n": 2, "x": {"y": [1.5, None]}},
    },
    {"prompt": None, "answer": None, "meta": None},
]


def test_arrow_json_reads_as_the_json_lines_that_it_came_from():
    datasets = pytest.importorskip("datasets", minversion="5")
    write("corpus/train.jsonl", json_lines(CHATS))
    loaded = datasets.Dataset.from_json("corpus/train.jsonl", cache_dir="cache")
    loaded.to_parquet("a.parquet")
    loaded.save_to_disk("saved")
    assert "arrow.json" in str(pq.read_schema("a.parquet").field("prompt").type)
    assert rows_of("a.parquet") == rows_of("saved") == rows_of(dataset="corpus") == CHATS
    written = passthrough_of("a.parquet")
    assert written.to_pylist() == pq.read_table("a.parquet").to_pylist()
    assert written.schema == pq.read_schema("a.parquet")
    for field in chunks_of("a.parquet")[0].schema:
        restored = unstored(written[field.name].combine_chunks(), field.type)
        assert column_values(restored) == [row[field.name] for row in CHATS]


def test_a_job_answers_arrow_json_as_it_does_json_lines(jobs):
    rows = [{"prompt": CHATS[1]["prompt"]}, {"prompt": "text"}]
    texts = [*(json.dumps(row["prompt"]) for row in rows), "{broken"]
    pq.write_table(pa.table({"prompt": pa.array(texts, pa.json_(pa.large_string()))}), "a.parquet")
    jobs.run(f"input.path={write('a.jsonl', json_lines(rows))}", "output.dir=expected")
    jobs.run("input.path=a.parquet")
    *good, bad = read_rows()
    assert [r["completion"] for r in good] == [r["completion"] for r in read_rows("expected")]
    assert bad["error"].startswith("bad_row") and [row["prompt"] for row in read_rows()] == texts


def test_a_tsv_file_that_can_be_read_two_ways_names_the_setting():
    write("a.tsv", 'id\tprompt\n1\t"Open\n2\tplain\n3\t5"\n4\tlast\n')
    assert "line 2" in (message := refusal("a.tsv")) and "input.format=tsv" in message
    assert prompts_of("a.tsv", format="tsv") == ['"Open', "plain", '5"', "last"]
    assert prompts_of("a.tsv", format="csv") == ["Open\n2\tplain\n3\t5", "last"]


def random_table(generator, pieces):
    def cell():
        return "".join(generator.choices(pieces, k=generator.randrange(5)))

    width = generator.randrange(1, 4)
    rows = [[cell() for _ in range(width)] for _ in range(generator.randrange(1, 8))]
    for row in rows:  # A row of blank cells would be passed over.
        row[generator.randrange(width)] += "w"
    return [["prompt", "b", "c"][:width], *rows]


def read_or_none(name, **options):
    """Returns None for a refusal that names the setting to choose."""
    try:
        return [
            row if isinstance(row, str) else [*row.values()] for row in rows_of(name, **options)
        ]
    except BatchspecError as error:
        assert "et input." in str(error)
        return None


def test_what_the_csv_module_writes_reads_back(cases=100):
    refused = 0
    for seed in range(cases):
        generator = random.Random(seed)
        table = random_table(generator, ["a", "é", '"', '""', ",", ";", "\t", "|", " ", "\n", "\\"])
        delimiter = generator.choice(",;\t|" if len(table[0]) > 1 else ",")
        quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        with open("a.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(table)
        refused += (rows := read_or_none("a.csv")) is None
        assert rows in (table[1:], None), seed
    assert refused < cases / 20


def test_a_cell_keeps_its_carriage_returns_if_rows_end_without_them():
    frame = pytest.importorskip("pandas").DataFrame({"prompt": ["a\r\nb\r", "\rc\n"], "n": "1"})
    frame.to_csv("a.csv", index=False, lineterminator="\n", quoting=csv.QUOTE_ALL)
    assert rows_of("a.csv") == frame.to_dict("records")


def test_cells_joined_with_tabs_read_back(cases=100):
    for seed in range(cases):
        table = random_table(random.Random(seed), ["a", "é", '"', ' "b" ', ",", " ", "\\"])
        if len(table[0]) == 1:
            continue
        text = "".join("\t".join(row) + "\n" for row in table)
        rows = read_or_none(write("a.tsv", text)) or read_or_none("a.tsv", format="tsv")
        if rows != table[1:]:  # Then a writer that quotes could have given these very bytes.
            assert rows == [*csv.reader(text.splitlines(), delimiter="\t", strict=True)][1:], seed


def random_value(generator, depth=0):
    kind = generator.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(generator, depth + 1) for _ in range(generator.randrange(3))]
    if kind == 6:
        keys = generator.sample(["a", "A", "", "b c"], generator.randrange(3))
        return {key: random_value(generator, depth + 1) for key in keys}
    text = "".join(generator.choices('a"\\\n\r}],\0\x85\u2028\ufeff😀', k=generator.randrange(5)))
    number = generator.choice([0, -1, 2**53 + 1, 2**63, 1.0, -0.0, 1e-300, float("inf")])
    return [None, True, number, text, text][kind]


def test_what_the_json_module_writes_reads_back(cases=100):
    for seed in range(cases):
        generator = random.Random(seed)
        rows = [
            {key: random_value(generator) for key in ("prompt", "b")}
            for _ in range(generator.randrange(2, 5))
        ]
        style = {"indent": generator.choice([None, 0, 2]), "ensure_ascii": seed % 2 == 0}
        each = "\n".join(json.dumps(row, **style) for row in rows)
        for text in (json.dumps(rows, **style), each):
            assert json.dumps(rows_of(write("a.json", text))) == json.dumps(rows), seed
        assert len(passthrough_of("a.json")) == len(rows)
