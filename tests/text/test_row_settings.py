"""Sampling settings from input columns, and what a job pins of the settings."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec.config.compose import compose_settings
from batchspec.config.train import train_config
from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import Sampling
from batchspec.output.folder import OutputFolder
from batchspec.text.row_settings import ColumnSettings
from running import read_rows, texts, write_prompts

JOB = Sampling(temperature=0.5)
BIASES = pa.map_(pa.int32(), pa.float32())


def settings(job=JOB, **columns):
    batch = pa.record_batch(columns)
    return ColumnSettings(job, {name: name for name in columns}, batch.schema).of(batch)


@pytest.mark.parametrize(
    ("name", "cells", "value"),
    [
        ("max_tokens", [12.0, None], 12),
        ("max_tokens", [" 12.0", ""], 12),
        ("seed", [str(2**60 + 1), " "], 2**60 + 1),
        ("temperature", [".25", ""], 0.25),
        ("ignore_eos", ["TRUE", ""], True),
        ("stop", ["007", ""], ["007"]),
        ("stop", [["a", "b"], None], ["a", "b"]),
        ("stop_token_ids", [[5.0], None], [5]),
        ("choices", ['["1", "no"]', None], ["1", "no"]),
        ("logit_bias", ['{"5": -1}', None], {5: -1}),
        ("logit_bias", pa.array([[(5, -1)], None], BIASES), {5: -1}),
        ("logit_bias", [{"5": -1, "6": None}, None], {5: -1}),
        ("json_schema", ['{"type": "null"}', None], {"type": "null"}),
        ("json_schema", [{"anyOf": [{"a": 1}, {"b": 2}]}, None], {"anyOf": [{"a": 1}, {"b": 2}]}),
    ],
)
def test_a_cell_sets_its_rows_value_and_a_null_leaves_the_jobs(name, cells, value):
    assert settings(**{name: cells}) == [replace(JOB, **{name: value}), None]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("max_tokens", 12.5),
        ("max_tokens", True),
        ("temperature", float("nan")),
        ("temperature", "hot" * 1000),
        ("choices", '["\\ud800"]'),
        ("logit_bias", "[" * 10**5),
        ("json_schema", "schema.json"),
        ("json_schema", '"schema.json"'),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_cell_fails_its_row_and_is_never_opened_as_a_path(name, cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text("{}")
    (error,) = settings(**{name: [cell]})
    assert str(error).startswith(f"bad_settings: {name} ") and len(str(error)) < 500


def test_equal_values_share_an_object_and_a_rows_structure_replaces_the_jobs():
    first, second, third = settings(Sampling(choices=["a"]), regex=["x+", "x+", "y+"])
    assert first is second and (first, third) == (Sampling(regex="x+"), Sampling(regex="y+"))


def test_each_row_gets_the_text_of_a_job_with_its_settings(jobs):
    cells = {"Temp": [0, None, -1, None], "cap": [3.0, None, None, None]}
    cells |= {"form": [None, None, None, "[0-9]{3}"], "prompt": list("abcd")}
    pq.write_table(pa.table(cells), "in.parquet")
    jobs.run("sampling.columns={temperature: temp, regex: form}", "sampling.columns.max_tokens=cap")
    jobs.run("output.dir=plain")
    jobs.run("output.dir=greedy", "sampling.temperature=0", "sampling.max_tokens=3")
    assert texts()[:2] == [texts("greedy")[0], texts("plain")[1]]
    assert read_rows()[2]["error"].startswith("bad_settings: temperature must be")
    assert re.fullmatch("[0-9]{3}", read_rows()[3]["completion"])
    assert "sampling.columns was" in jobs.run(status=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.columns.seed=sede", "sampling.columns.seed names 'sede'"),
        ("sampling.columns.heat=id", "'heat' is not one of the settings"),
        ("sampling.columns.n=id", "n cannot vary by row"),
        ("sampling.columns=id", "must map settings to columns"),
        ("sampling.json_schema=none.json", "cannot read sampling.json_schema=none.json"),
        ("output.top_logprobs=true", "output.top_logprobs must be a whole number"),
        ("output.reasoning_tags=[<a>,</a>]", "needs output.reasoning=true"),
        ("prompt.chat_template_kwargs.tokenize=true", "cannot set tokenize"),
        ("export.path=x", "applies only to job=export"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(jobs, override, message):
    write_prompts()
    assert message in jobs.run("model.name=.", override, status=2)


def test_logprob_columns_have_their_types_and_are_null_in_an_error_row(jobs):
    pq.write_table(pa.table({"prompt": ["a", None], "logprobs": [1, 2]}), "in.parquet")
    logprobs = ["output.logprobs=true", "output.top_logprobs=2", "output.prompt_logprobs=true"]
    jobs.run(*logprobs, "output.token_ids=true", "sampling.temperature=0")
    schema, floats = pq.read_schema(next(Path("out/data").iterdir())), pa.list_(pa.float32())
    types = {"logprobs": floats, "prompt_logprobs": floats, "top_logprobs": pa.list_(floats)}
    types["top_token_ids"] = pa.list_(pa.list_(pa.int32()))
    assert {name: schema.field(name).type for name in types} == types
    good, bad = read_rows()
    assert [ids[0] for ids in good["top_token_ids"]] == good["token_ids"]
    assert [top[0] for top in good["top_logprobs"]] == pytest.approx(good["logprobs"])
    first, *rest = good["prompt_logprobs"]
    assert first is None and len(rest) == good["prompt_tokens"] - 1 and max(rest) < 0
    assert [bad[name] for name in types] == [None] * 4 and bad["input_logprobs"] == 2
    changed = jobs.run(*logprobs, "output.top_logprobs=3", status=2)
    assert "output.top_logprobs was 2 and is now 3" in changed


def test_a_schema_is_pinned_by_its_content_and_the_jobs_file_serves_for_training(jobs):
    write_prompts(count=2)
    schema = {"enum": ["a", "b"], "description": "long " * 100}
    Path("s.json").write_text(json.dumps(schema))
    Path("moved.json").write_text(json.dumps(schema, indent=2))
    own = ["sampling.json_schema=s.json", "sampling.logit_bias={13: -1}", "output.reasoning=true"]
    own += ["sampling.columns.seed=id", "output.reasoning_tags=[<a>,</a>]"]
    jobs.run(*own)
    assert {text for *_, text in texts()} <= {'"a"', '"b"'}
    assert "already complete" in jobs.run(*own, "sampling.json_schema=moved.json")

    def train():
        given = ["job=train_drafter", "input.path=out", "output.dir=head", *own]
        pinned = OutputFolder(Path("out")).manifest().pinned
        composed = compose_settings(given)
        del composed["command"]
        train_config(composed).refuse_others(pinned)

    train()
    Path("s.json").write_text(json.dumps(schema | {"enum": ["a"]}))
    printed = jobs.run(*own, status=2)
    assert "sampling.json_schema has changed" in printed and "enum" not in printed
    assert len(printed.partition(", with output.keep_from")[0]) < 200
    with pytest.raises(BatchspecError, match=r"sampling\.json_schema is"):
        train()
