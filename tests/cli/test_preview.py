import json
import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def preview(jobs, tmp_path_factory):
    model = tmp_path_factory.mktemp("weightless") / "model"
    shutil.copytree(jobs.model, model, ignore=shutil.ignore_patterns("*.safetensors"))

    def printed(rows, *overrides, job="preview", status=0):
        Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        given = [f"job={job}", f"model.name={model}", "input.path=in.jsonl", *overrides]
        return jobs.main(*given, status=status)

    return printed


def test_it_shows_prompts_counts_and_errors_without_weights_and_writes_nothing(preview):
    prompts = ["a\x1b[2J\r\nb\x9b\u202e", None, [-1], "x" * 300, "5th", "6th"]
    printed = preview([{"prompt": prompt} for prompt in prompts])
    shown = "<s>[user]a\\x1b[2J\\r\nb\\x9b\\u202e<|end|>[assistant]"
    assert f"--- row 0: 32 tokens ---\n{shown}\n" in printed
    for row, code in enumerate(["null_prompt", "bad_prompt", "prompt_too_long"], 1):
        assert f"--- row {row}: error ---\n{code}: " in printed
    assert "5th" in printed and "6th" not in printed
    assert "5 rows of the input's 6; 3 fail" in printed
    assert os.listdir() == ["in.jsonl"]


def test_a_job_file_is_previewed_with_its_truncation_and_row_settings(preview):
    Path("job.yaml").write_text(
        "prompt: {template: 'Say {{ word }}', chat: false, truncate: left, max_tokens: 4}\n"
        "sampling.columns: {max_tokens: cap}\noutput.dir: out\nlauncher: local"
    )
    rows = [{"word": "hello", "cap": 7}, {"word": "unseen"}]
    printed = preview(rows, "command=preview", "preview.rows=1", job="job.yaml")
    assert "row 0: 4 tokens, after 6 were removed, max_tokens=7 ---\n<s>llo\n--- 1 " in printed
    assert sorted(os.listdir()) == ["in.jsonl", "job.yaml"]


def test_what_the_job_would_refuse_is_refused(preview):
    unread = "prompt.chat_template_kwargs.enable_thinking=false"
    assert "never reads" in preview([{"prompt": "a"}], unread, status=2)
