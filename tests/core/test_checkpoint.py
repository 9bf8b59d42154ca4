"""What a checkpoint's tokenizer, template and generation config do to prompts and text."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import normalizers, processors

from batchspec import BatchspecError
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.generation_config import unapplied_settings
from running import read_rows, write_prompts
from tiny_models import CHAT_TEMPLATE, EOS, VOCAB, make_tokenizer


@pytest.fixture
def model(jobs, tiny):
    jobs.model = Path(shutil.copytree(tiny, "model"))
    write_prompts(count=2)
    return jobs.model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_tokenizer_that_names_the_wrong_class_gives_its_own_ids(model):
    edit(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer, text = Checkpoint.find("model").tokenizer(), "Name a river, é."
    assert tokenizer.encode(text) == make_tokenizer().encode(text)
    assert tokenizer.chat_template == CHAT_TEMPLATE


def test_a_tokenizer_that_changes_text_is_refused(model):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    tokenizer.save_pretrained(model)
    with pytest.raises(BatchspecError, match="comes back as 'Nameariver"):
        Checkpoint.find("model").tokenizer()


def test_a_tokenizers_surprises_are_warned_of(jobs, model):
    assert "the tokenizer" not in jobs.run("command=preview")
    tokenizer = make_tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.NFKC()
    backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", EOS)])
    tokenizer.save_pretrained(model)
    printed = jobs.run("command=preview")
    assert "it reads 'x² ½' as 'x2" in printed and "ends raw text with </s>" in printed


def test_a_processors_template_applies_and_is_pinned(jobs, model):
    (model / "chat_template.jinja").unlink()
    assert "without a chat template" in jobs.run("command=preview")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert "[user]row 0<|end|>" in jobs.run("command=preview")
    assert "through the model's chat template" in jobs.run()
    edit(model / "chat_template.json", chat_template="other")
    assert "model.processor_template has changed" in jobs.run(status=2)


def test_mistrals_own_chat_format_is_not_mistaken_for_none(jobs, model):
    (model / "chat_template.jinja").unlink()
    (model / "tekken.json").write_text("{}")
    assert "prompt.chat=false" in jobs.run("command=preview", status=2)
    assert "---\n<s>row 0" in jobs.run("command=preview", "prompt.chat=false")


def test_settings_that_are_not_applied_are_named(jobs, model):
    suggested = {"suppress_tokens": [5], "min_new_tokens": 3, "do_sample": False}
    harmless = {"num_beams": 1, "bad_words_ids": None, "temperature": 0.5}
    edit(model / "generation_config.json", **suggested, **harmless)
    assert unapplied_settings(Checkpoint.find("model")) == suggested
    assert "suggests suppress_tokens=[5], which is not applied" in jobs.run()
    (model / "generation_config.json").unlink()
    edit(model / "config.json", **harmless)
    assert unapplied_settings(Checkpoint.find("model")) == {"temperature": 0.5}


def test_settings_that_ban_every_token_are_refused(jobs, model):
    banned = [f"sampling.stop_token_ids={list(range(VOCAB))}", "sampling.min_tokens=1"]
    assert "min_tokens bans them all" in jobs.run(*banned, status=2)


def test_special_tokens_stay_in_the_text_if_asked(jobs, model):
    jobs.run("sampling.logit_bias={0: 100}", "sampling.skip_special_tokens=false")
    assert [row["completion"] for row in read_rows()] == ["<s>" * 8] * 2
