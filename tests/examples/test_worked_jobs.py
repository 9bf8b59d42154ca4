"""The job files in jobs/, run as their comments say, with only the model and sizes replaced."""

import json
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cards import card_counts
from running import read_rows
from tiny_models import EOS, make_tokenizer, save_model, save_reciter

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def run(jobs):
    Path("jobs").symlink_to(JOBS)

    def job(name, model, source, out, *overrides):
        paths = [f"model.name={model}", f"input.path={source}", f"output.dir={out}"]
        jobs.main(f"job=jobs/{name}.yaml", *paths, "engine.kv_cache_tokens=4096", *overrides)
        return read_rows(out)

    return job


def test_rephrase(run, tiny):
    pq.write_table(pa.table({"text": ["Short.", "long " * 200]}), "documents.parquet")
    rows = run("rephrase", tiny, "documents.parquet", "out", "sampling.max_tokens=8")
    assert [row["truncated_tokens"] > 0 for row in rows] == [False, False, True, True]
    assert len({row["completion"] for row in rows} - {None}) == 4


def test_reason_then_judge(run):
    problems = {"problem": ["2 + 2?", None], "answer": ["4", "5"]}
    pq.write_table(pa.table(problems), "problems.parquet")
    # A reciter cannot repeat a token, so its tags are one character each.
    thinker = save_reciter("thinker", [*make_tokenizer().encode("(sum)4")[1:], EOS])
    tags = "output.reasoning_tags=['(',')']"
    solutions = run("reason", thinker, "problems.parquet", "solutions", tags)
    assert [(row["reasoning"], row["completion"]) for row in solutions] == [
        *[("sum", "4")] * 8,
        *[(None, None)] * 8,
    ]

    judge = save_model("judge", max_position_embeddings=4096)
    verdicts = run("judge", judge, "solutions", "verdicts")
    verdicts.sort(key=lambda row: (row["input_row_index"], row["input_sample_index"]))
    keys = ("row_index", "sample_index", "completion", "error")
    assert [[row[f"input_{key}"] for key in keys] for row in verdicts] == [
        [row[key] for key in keys] for row in solutions
    ]
    schema = json.loads((JOBS / "judge.schema.json").read_text())
    for row in verdicts[:8]:
        jsonschema.validate(json.loads(row["completion"]), schema)
    assert all(row["error"].startswith("template_error") for row in verdicts[8:])
    assert card_counts("verdicts")[:4] == [16, 8, 0, 8]
    assert '"maxLength": 300' in Path("verdicts/README.md").read_text()

    cut = ["sampling.max_tokens=3", "sampling.n=1", "input.limit=1", tags]
    (solution,) = run("reason", thinker, "problems.parquet", "cut", *cut)
    (verdict,) = run("judge", judge, "cut", "cut-verdicts")
    assert (solution["completion"], verdict["finish_reason"]) == ("", "stop")
