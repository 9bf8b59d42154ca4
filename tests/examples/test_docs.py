"""The manual against the code: its keys, defaults and links, and its main examples."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchspec.config.keys import known_keys, split_entry
from running import read_rows, texts, write_prompts
from tiny_models import save_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_what_the_comments_in_conf_give():
    with_tables = runpy.run_path(str(ROOT / "scripts/key-tables"))["with_tables"]
    page = (ROOT / "docs/configuration.md").read_text()
    assert with_tables(page) == page, "run scripts/key-tables"
    assert with_tables(page.replace("| `sampling.n` | 1 |", "| `sampling.n` | 2 |")) == page
    assert "| `sampling.n` | 1 | Samples of each row |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_sets_only_real_keys_and_links_to_real_places(page):
    text, groups = page.read_text(), "|".join({key.split(".")[0] for key in known_keys()})
    keys = re.findall(rf"(?<![\w./])((?:{groups})\.[\w.]+)=", text)
    assert [key for key in keys if split_entry(key)[0] not in known_keys()] == []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readmes_table_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_readmes_first_job_runs_as_written(jobs, capsys):
    text = PAGES[0].read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(jobs.model))
    _, job, load = re.findall(r"^```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    job = job.replace("python -m batchspec", '"$0" -m batchspec engine.kv_cache_tokens=1024')
    subprocess.run(["bash", "-ec", job, sys.executable], check=True)
    exec(load)
    assert capsys.readouterr().out.count("'completion': ") == 4


def test_the_examples_files_make_a_drafter_and_a_family(jobs):
    layers = ["sliding_attention", "full_attention"]
    jobs.model = save_model("model", "cwm", sliding_window=8, layer_types=layers, pad_token_id=0)
    for folder in ("batchspec", "conf"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    text = (ROOT / "docs/contributing.md").read_text()
    for path, content in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        Path(path).write_text(content)
    os.rename("conf", "batchspec_conf")
    write_prompts()
    assert "transformers' own modules" in jobs.run("drafter=none", "output.dir=plain")
    command = jobs.command("drafter=repeat", "drafter.tokens=3")
    assert (
        "fused path" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    )
    assert texts() == texts("plain")
    assert all(row["num_draft_tokens"] for row in read_rows() if row["completion_tokens"] > 2)
