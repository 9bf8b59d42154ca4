"""The recipes in jobs/recipes and in the manual, with only the model and sizes replaced."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chat_formats import published_template
from running import read_rows
from tiny_models import END_OF_TURN, EOS, make_tokenizer, save_reciter

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(jobs, monkeypatch):
    Path("jobs").symlink_to(ROOT / "jobs")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def job(name, model, columns, *overrides):
        if columns:
            pq.write_table(pa.table(columns), "in.parquet")
        source = "input.path=in.parquet" if columns else "input.rows=3"
        settings = [f"model.name={model}", source, "output.dir=out", "engine.kv_cache_tokens=4096"]
        jobs.main(
            f"job={name if '.' in name else f'jobs/recipes/{name}.yaml'}", *settings, *overrides
        )
        return read_rows()

    return job


def reciter(text, **settings):
    ids = make_tokenizer().encode(text, add_special_tokens=False)
    return save_reciter("model", [*ids, EOS], **settings)


def test_rejection_sampling(run, tiny):
    problems = {"question": ["a", "b", "c"], "answer": ["so #### 2", "#### 1,000", "none"]}
    rows = run("solve", tiny, problems, "sampling.choices=[1,2]", "sampling.temperature=100")
    assert [row["finish_reason"] for row in rows] == ["stop", "rejected", "error"]
    assert rows[0]["solution"] == "2" and rows[0]["attempts"] == rows[0]["num_calls"]
    assert rows[1]["num_calls"] == 8


def test_the_manuals_recipe(run):
    text = (ROOT / "docs/recipes.md").read_text()
    source, job = re.findall(r"^```(?:python|yaml)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    Path("recipes.py").write_text(source), Path("job.yaml").write_text(job)
    rows = run("job.yaml", reciter("42"), {"question": ["a", "b"], "answer": ["42", "7"]})
    assert [(row["solution"], row["attempts"]) for row in rows] == [("42", 1), (None, None)]


def test_a_dialogue(run):
    model = reciter("Why?", max_position_embeddings=1024)
    (row,) = run("dialogue", model, {"prompt": ["Tell me about the longest rivers."]})
    assert [m["role"] for m in row["messages"]] == ["user", "assistant"] * 3
    assert {m["content"] for m in row["messages"][1:]} == {"Why?"}
    assert row["num_calls"] == 5 and row["cached_tokens"] > row["prompt_tokens"] / 3


def test_a_tool_loop(run):
    """The model calls the tool after the user's turn. A tool's result makes it answer."""
    call = '<tool_call>\n{"name": "calculate", "arguments": {"left": 6, "operation": "*", '
    call += '"right": 7}}\n</tool_call>'
    template = published_template("qwen2_5") + "{{ 'R' if messages[-1].role == 'tool' }}"
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens([call])
    ids = [*tokenizer.encode(f"{call}", add_special_tokens=False), END_OF_TURN]
    ids += [*tokenizer.encode("R42", add_special_tokens=False), EOS]
    model = save_reciter("model", ids, tokenizer, max_position_embeddings=2048)
    settings = ["prompt.chat_template_kwargs=null", f"sampling.stop_token_ids=[{END_OF_TURN}]"]
    (row,) = run("tool_loop", model, {"question": ["6 times 7?"]}, *settings)
    _, asked, result, answer = map(json.loads, row["messages"])
    (made,) = asked["tool_calls"]
    assert made["function"]["arguments"] == {"left": 6, "operation": "*", "right": 7}
    assert result == {"role": "tool", "tool_call_id": made["id"], "content": "42.0"}
    assert answer["content"] == row["answer"] == "42"


def test_magpie(run):
    rows = run("magpie", reciter("Hi"), None)
    pair = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
    assert [row["messages"] for row in rows] == [pair] * 3
    assert rows[0]["prompt_tokens"] == 2 * len("_[user]") + len("Hi_[assistant]")


def test_long_documents_in_chunks(run):
    document = "A first sentence. And a second one.\n\n" * 30 + "é" * 300
    model, size = reciter("Hi"), "recipe.args.chunk_tokens=100"
    long, empty = run("chunks", model, {"text": [document, " "]}, size)
    chunks = runpy.run_path("jobs/recipes/chunks.py")["split"](document, make_tokenizer(), 100)
    assert "".join("".join(chunks).split()) == "".join(document.split())
    assert max(len(chunk.encode()) for chunk in chunks) <= 100 and chunks[0].endswith("one.")
    assert long["chunks"] == long["num_calls"] == len(chunks)
    assert empty["finish_reason"] == "rejected"
    shutil.rmtree("out")
    (cut_off,) = run("chunks", model, {"text": ["Short."]}, size, "sampling.max_tokens=1")
    assert cut_off["finish_reason"] == "rejected"
