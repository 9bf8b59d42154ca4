"""Each kind of file, as people save it and as it gets damaged."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.inputs.formats.base import MAX_DEPTH, MAX_ROW_SIZE
from input_files import (
    json_lines,
    passthrough_of,
    prompts_of,
    refusal,
    rows_of,
    write,
)
from running import read_rows, texts

ROWS = [
    {"id": "01", "prompt": "007"},
    {"id": "02", "prompt": 'Say "é", then;\nstop'},
    {"id": "03", "prompt": " 漢字\u2028NA "},
]
CSV = 'id,prompt\n01,007\n02,"Say ""é"", then;\nstop"\n03, 漢字\u2028NA \n'


def with_delimiter(delimiter):
    return CSV.replace(",", delimiter).replace(f"{delimiter} then", ", then")


CLEAN = {
    "a.csv": CSV,
    "a.tsv": with_delimiter("\t"),
    "a.jsonl": json_lines(ROWS),
    "a.ndjson": json_lines(ROWS),
    "lines.json": json_lines(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\x1a",
    "no last line end": lambda text: text.removesuffix("\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", SAVED)
def test_every_text_format_reads_alike_however_it_is_saved(way):
    suffix = ".gz" if way == "gzip" else ""
    for name, text in CLEAN.items():
        assert rows_of(write(name + suffix, SAVED[way](text))) == ROWS, name
    plain = write(f"a.txt{suffix}", SAVED[way]('007\n\n "é", b\x0cc \n'))
    assert prompts_of(plain) == ["007", ' "é", b\x0cc ']


COMPRESSORS = {
    ".gz": partial(pa.compress, codec="gzip", asbytes=True),
    ".zst": partial(pa.compress, codec="zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression_is_told_from_the_content_whatever_the_name(suffix):
    compress, text = COMPRESSORS[suffix], CSV.encode()
    assert rows_of(write(f"a.csv{suffix}", compress(text))) == ROWS
    assert rows_of(write("a.csv", compress(text))) == ROWS
    assert rows_of(write(f"a.csv{suffix}", text)) == ROWS
    assert rows_of(write(f"a.csv{suffix}", compress(text[:15]) + compress(text[15:]))) == ROWS
    assert "ended before" in refusal(write(f"a.csv{suffix}", compress(text)[:-9]))


def test_a_binary_file_under_a_text_name_is_refused():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.csv", CSV)
    assert "application/zip" in (message := refusal(write("a.csv", archive.getvalue())))
    assert "Excel" in message and refusal("a.csv", encoding="cp1252") == message
    pq.write_table(pa.Table.from_pylist(ROWS), "a.txt")
    assert "parquet" in refusal("a.txt")
    lines = ["%PDF-1.7 starts a PDF", "\x1b[1mbold\x1b[0m"]
    assert prompts_of(write("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("codec", "invalid", "rows_before"),
    [
        ("utf-8", b"\xff", 1),
        ("utf-8", b"\xff", 20),
        ("utf-16-be", b"\xdc\0", 1),
        ("utf-32-le", b"\xff" * 4, 1),
    ],
)
def test_invalid_bytes_after_a_byte_order_mark_spoil_one_row(codec, invalid, rows_before):
    before = '\ufeff"prompt",id\n' + "a,1\n" * rows_before
    write("a.csv", before.encode(codec) + invalid + ",2\nc,3\n".encode(codec))
    *good, bad, last = prompts_of("a.csv")
    assert (good, last) == (["a"] * rows_before, "c") and "bytes that are not utf-" in bad


def test_utf_16_without_a_mark_is_told_from_utf_8_with_a_nul():
    lines = ["日本語の文章をここに書きます"] * 3
    assert prompts_of(write("a.txt", "\n".join(lines).encode("utf-16-le"))) == lines
    lines = ["one prompt", "with a \0 in it", "and another"]
    assert prompts_of(write("a.txt", "\n".join(lines))) == lines
    assert prompts_of(write("a.txt", "a\0b")) == ["a\0b"]
    lines = ["😀" * 20, "hello there"]
    assert prompts_of(write("a.txt", "\n".join(lines).encode("utf-16-be"))) == lines


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("line", ["plain words", "привет мир", "🎉 hi 😀"])
def test_damaged_wide_text_without_a_mark_needs_its_encoding(codec, line):
    write("a.txt", f"{line}\n\udc00\n{line}\n".encode(codec, "surrogatepass"))
    assert "input.encoding" in refusal("a.txt")
    assert "input.encoding" in refusal("a.txt", format="csv")
    first, bad, last = prompts_of("a.txt", encoding=codec)
    assert first == last == line and bad.startswith("bad_row")


@pytest.mark.parametrize(
    "text",
    [
        with_delimiter(";"),
        with_delimiter("\t"),
        with_delimiter("|"),
        "sep=;\n" + with_delimiter(";"),
        "sep=~\n" + with_delimiter("~"),
        "My prompts\n" + CSV,
        "Exported, at noon\n\n" + CSV,
        "Prompts, all of them;\n;\n" + with_delimiter(";"),
        CSV.replace("id,prompt", " id ,prompt  "),
        CSV.replace("01,", ',\n"",""\n01,'),
        CSV.replace("prompt\n", "prompt,,\n").replace("007", "007,,"),
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(text):
    assert rows_of(write("a.csv", text)) == ROWS


def test_headers_and_cells():
    assert rows_of(write("a.csv", "Title\nID;PROMPT\n1;a,b\n")) == [{"ID": "1", "PROMPT": "a,b"}]
    assert rows_of(write("a.csv", ",prompt\n0,a\n")) == [{"column_1": "0", "prompt": "a"}]
    assert rows_of(write("a.csv", 'id, prompt\n1, "a, b"\n')) == [{"id": "1", "prompt": "a, b"}]
    assert rows_of(write("a.csv", '"a, b",prompt\n x, y\n')) == [{"a, b": " x", "prompt": " y"}]
    assert prompts_of(write("a.tsv", 'prompt\n"Hi" I said\n"open\n')) == ['"Hi" I said', '"open']
    one_column = 'Title\nprompt\na, b; c\n"d,e"\n""\nprompt\n'
    assert prompts_of(write("a.csv", one_column)) == ["a, b; c", "d,e", "", "prompt"]
    assert prompts_of(write("a.tsv", 'id\tprompt\n1\t"Hi" she said\n')) == ['"Hi" she said']
    assert rows_of(write("a.csv", "Title\nq;a\n1;2\n"), columns=[]) == [{"q": "1", "a": "2"}]


@pytest.mark.parametrize(
    ("text", "option", "value", "expected"),
    [
        ("id,text\n1,prompt\n2,b\n", "skip_lines", 1, {"1": "2", "prompt": "b"}),
        ("Prompt\nid,prompt\n1,a\n", "skip_lines", 1, {"id": "1", "prompt": "a"}),
        ("a,prompt,b;prompt;c\n1,2,3;4;5\n", "delimiter", "semicolon", {"prompt": "4"}),
        ("prompt\nà\né\nî\n".encode("cp1252"), "encoding", "cp1252", {"prompt": "à"}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(text, option, value, expected):
    assert f"input.{option}" in refusal(write("a.csv", text))
    assert expected.items() <= rows_of("a.csv", **{option: value})[0].items()


def test_options_work_on_every_text_format():
    assert prompts_of(write("a.dat", "junk\n{}\n"), format="text", skip_lines=1) == ["{}"]
    assert rows_of(write("a.json", f"// note\n{json.dumps(ROWS)}"), skip_lines=1) == ROWS
    assert rows_of(write("a.txt", CSV.encode("utf-16-be")), format="csv", encoding="utf-16") == ROWS
    assert rows_of(write("a.csv", with_delimiter("\t")), delimiter="\\t") == ROWS


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.csv", {"format": "xlsx"}, "input.format must be one of"),
        ("a.csv", {"encoding": "base64"}, "must be a text encoding's name"),
        ("a.csv", {"encoding": "cp1252"}, "byte-order mark says utf-8"),
        ("a.csv", {"delimiter": ";;"}, "input.delimiter must be"),
        ("a.csv", {"skip_lines": -1}, "input.skip_lines must be"),
        ("a.csv", {"skip_lines": 99}, "fewer lines than input.skip_lines"),
        ("a.csv", {"split": "train"}, "input.split applies only"),
        ("a.jsonl", {"delimiter": ","}, "input.delimiter does not apply to jsonl"),
        ("a.parquet", {"encoding": "utf-8"}, "input.encoding does not apply to parquet"),
        ("a.parquet", {"skip_lines": 0}, "input.skip_lines does not apply to parquet"),
        ("a.dat", {}, "set input.format"),
    ],
)
def test_an_option_that_cannot_work_is_refused(name, options, message):
    assert message in refusal(write(name, CSV.encode("utf-8-sig")), **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", CSV, "no row of the input can be read as jsonl"),
        ("a.jsonl.gz", gzip.compress(json_lines(ROWS).encode(), mtime=0)[:-9], "ended before"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}]', "line 3: invalid JSON"),
        ("a.json", '[{"prompt": "a"}', "ends before its array does"),
        ("a.json", '[{"prompt": "a"} {}]', "a comma or ] is missing"),
        ("a.json", '[{"prompt": "a"}]\n[]', "line 2: more follows the array"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns named 'prompt'"),
        ("a.csv", 'id,prompt\n1,"a\nb "c" d\ne"\n', "line 2: a quote is not closed"),
        ("a.parquet", CSV, "a.parquet"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(name, content, message):
    assert message in refusal(write(name, content))


def nested(depth):
    return b'{"prompt": "deep", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"prompt": "cut', "invalid JSON"),
        (b'["prompt"]', "expected a JSON object, not an array"),
        (b'{"prompt": "\xff"}', "not utf-8"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        pytest.param(b'{"n": ' + b"9" * 5000 + b"}", "digits", id="digits"),
        pytest.param(nested(MAX_DEPTH + 1), "limit of 64 levels", id="deep"),
        pytest.param(nested(100_000), "limit of 64 levels", id="deeper"),
    ],
)
def test_a_malformed_json_line_keeps_its_place(line, fault):
    text = b'{"prompt": "\\ud83d\\ude00"}\n\n' + line + b"\n" + nested(MAX_DEPTH)
    first, bad, last = prompts_of(write("a.jsonl", text))
    assert (first, last) == ("😀", "deep")
    assert bad.startswith("bad_row: line 3: ") and fault in bad


def test_a_malformed_element_of_an_array_keeps_its_place():
    first, bad, deep, last = prompts_of(
        write("a.json", b'[{"prompt": "a"},\n7,\n' + nested(99) + b',{"prompt": "b"}]')
    )
    assert (first, bad, last) == ("a", "bad_row: line 2: expected a JSON object, not a number", "b")
    assert "limit of 64 levels" in deep
    assert "limit of 64 levels" in refusal(write("a.json", "[" * 100_000))


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b"2", "1 cells, but the header has 2"),
        (b"2,b,c", "3 cells, but the header has 2"),
        (b"2,\xff", "not utf-8"),
        (b'2,"b"c', "text follows a closing quote"),
        (b'2,"never closed', "a quote is not closed"),
        (b"id,prompt", "repeats the header"),
    ],
)
@pytest.mark.parametrize("last", [b"4,e", b'4,"e"'])
def test_a_malformed_csv_row_keeps_its_place(line, fault, last):
    first, bad, *rest = prompts_of(
        write("a.csv", b'id,prompt\n1,"a\nb"\n%b\n3,d\n%b' % (line, last))
    )
    assert (first, rest) == ("a\nb", ["d", "e"])
    assert bad.startswith("bad_row: line 4: ") and fault in bad


def test_a_row_over_the_limit_is_an_error_row_where_its_end_is_clear():
    long = "x" * (MAX_ROW_SIZE + 100)
    expected = ["a", "bad_row: line 3: the row is larger than the limit of 64 MiB", "b"]
    assert prompts_of(write("a.csv", f'prompt\na\n"{long}"\nb')) == expected
    assert prompts_of("a.csv", format="text", skip_lines=1) == expected
    assert "limit of 64 MiB" in refusal(write("a.json", f'[{{"prompt": "{long}"}}]'))
    paragraphs = ("x" * 2**20 + "\n") * 70
    assert "line 2: a quote is not" in refusal(write("a.csv", f'id,prompt\n1,"a\n{paragraphs}'))
    pq.write_table(pa.table({"prompt": ["a", long, "b"]}), "a.parquet")
    assert prompts_of("a.parquet") == ["a", expected[1].replace("line 3: ", ""), "b"]


def test_rows_may_straddle_the_blocks_in_which_a_file_is_read():
    rows = [{"prompt": "é\\" * (i % 50), "n": -i * 1.5e-7, "b": i % 2 == 0} for i in range(9000)]
    rows[4000]["prompt"] = "long " * 100_000
    assert rows_of(write("a.json", json.dumps(rows))) == rows
    assert rows_of(write("a.jsonl", json_lines(rows))) == rows


TYPED = {
    # name: the values, the output's type, and its values if they differ
    "nulls_first": ([None, None, "a"], pa.string()),
    "all_null": ([None, None, None], pa.string()),
    "int_then_float": ([1, 2, 2.5], pa.float64()),
    "ids": ([[1, 2, 3], [], [4.5]], pa.list_(pa.float64())),
    "empty_lists": ([[], [], [None]], pa.list_(pa.string())),
    "wide": ([2**63 - 1, -(2**63), 0], pa.int64()),
    "huge": ([1, 2**64, None], pa.string(), ["1", str(2**64), None]),
    "wide_and_float": ([2**53 + 1, 0.5, 1], pa.string(), [str(2**53 + 1), "0.5", "1"]),
    "int_and_text": ([1, "b", True], pa.string(), ["1", "b", "true"]),
    "empty_object": ([{}, {}, None], pa.string(), ["{}", "{}", None]),
    "inner_clash": ([{"a": 1}, {"a": "é"}, None], pa.string(), ['{"a": 1}', '{"a": "é"}', None]),
    "cased": ([{"a": 1}, {"A": 2}, None], pa.string(), ['{"a": 1}', '{"A": 2}', None]),
    "late_field": (
        [{"a": 1}, {}, {"b": "c"}],
        pa.struct({"a": pa.int64(), "b": pa.string()}),
        [{"a": 1, "b": None}, {"a": None, "b": None}, {"a": None, "b": "c"}],
    ),
}


@pytest.mark.parametrize("files", [1, 3])
def test_one_schema_holds_every_row_and_prompts_see_values_as_written(files):
    rows = [{name: column[0][i] for name, column in TYPED.items()} for i in range(3)]
    for index in range(files):
        write(f"in/{index}.jsonl", json_lines(rows[index::files]))
    assert json.dumps(rows_of("in")) == json.dumps(rows)  # as text, 1 is not 1.0
    table = passthrough_of("in")
    for name, (values, kind, *changed) in TYPED.items():
        assert (table[name].type, table[name].to_pylist()) == (kind, [values, *changed][-1]), name


def test_a_key_may_first_appear_in_the_last_row():
    rows = rows_of(write("a.jsonl", json_lines([{"prompt": "a"}] * 999 + [{"late": 1}])))
    assert (rows[0], rows[-1]) == ({"prompt": "a", "late": None}, {"prompt": None, "late": 1})


def test_objects_keyed_by_data_do_not_grow_the_schema():
    write("a.jsonl", json_lines({"votes": {f"user{i}": 1}} for i in range(2000)))
    assert passthrough_of("a.jsonl")["votes"][7].as_py() == '{"user7": 1}'
    write("a.jsonl", json_lines({f"user{i}": 1} for i in range(10_001)))
    assert "more than 10,000 different keys" in refusal("a.jsonl")


def test_a_job_takes_each_kind_of_prompt_from_one_file(jobs):
    prompts = ["hi", [{"role": "user", "content": "hi"}], [5, 6, 7], 7]
    write("a.jsonl", "{oops\n" + json_lines({"prompt": prompt} for prompt in prompts))
    jobs.run("input.path=a.jsonl", "sampling.temperature=0")
    broken, text, messages, ids, number = read_rows()
    assert text["completion"] == messages["completion"] and ids["prompt_tokens"] == 3
    assert [row["error"] for row in (text, messages, ids)] == [None] * 3
    assert broken["error"].startswith("bad_row: line 1: ")
    assert number["error"].startswith("bad_prompt")


def test_a_job_writes_json_columns_in_types_that_every_reader_opens(jobs):
    duckdb, pandas, polars, datasets = map(
        pytest.importorskip, ("duckdb", "pandas", "polars", "datasets")
    )
    rows = [{name: column[0][i] for name, column in TYPED.items()} for i in range(3)]
    text = json_lines(row | {"prompt": "a"} for row in rows) + nested(MAX_DEPTH).decode()
    jobs.run(f"input.path={write('a.jsonl', text)}")
    expected = passthrough_of("a.jsonl")
    assert pq.read_table("out/data").sort_by("row_index").select(expected.column_names) == expected
    assert len(duckdb.sql("select * from 'out/data/*.parquet'").fetchall()) == 4
    assert len(pandas.read_parquet("out/data")) == len(polars.read_parquet("out/data")) == 4
    part = "out/data/part-00000-000000.parquet"
    assert len(datasets.Dataset.from_parquet(part, cache_dir="cache")) == 4


def test_a_job_gives_a_spreadsheets_file_the_text_of_a_clean_one(jobs):
    pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet")
    jobs.run("output.dir=expected")
    saved = "My prompts\n" + with_delimiter(";").replace("prompt", " Prompt")
    write("a.csv", saved.replace("\n", "\r\n").encode("utf-16"))
    jobs.run("input.path=a.csv")
    assert texts() == texts("expected")
    printed = jobs.run("input.path=a.csv", "prompt.column=text", "output.dir=other", status=2)
    assert "['id', 'Prompt']" in printed
