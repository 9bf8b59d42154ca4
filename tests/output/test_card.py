import errno
import html
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import faults
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputPlan
from batchspec.job.origin import origin_of
from batchspec.output.card import markdown
from batchspec.output.card import publish as card
from batchspec.output.card.publish import Card
from batchspec.output.card.text import card_text
from batchspec.output.folder import OutputFolder
from batchspec.output.origin import Origin
from cards import card_counts
from running import read_rows, write_prompts

README = Path("out/README.md")
FOLDER = OutputFolder(Path("out"))


@pytest.fixture
def load(tmp_path):
    """The rows as `datasets` gives them, through one cache."""
    datasets = pytest.importorskip("datasets")

    def rows(folder="out"):
        splits = datasets.load_dataset(folder, cache_dir=str(tmp_path / "cache"))
        assert list(splits) == ["train"]
        return sorted(splits["train"], key=lambda row: (row["row_index"], row["sample_index"]))

    return rows


def test_the_folder_loads_as_a_dataset_and_the_card_describes_it(jobs, load):
    pq.write_table(pa.table({"prompt": ["a", None, "c"]}), "in.parquet")
    jobs.run("sampling.n=2", "sampling.temperature=0.25", "sampling.ignore_eos=true")
    jobs.main("job=report", "output.dir=out")
    for stray in ("eval.json", "logs/test.jsonl", "staging/part-00000-000001.parquet"):
        Path("out", stray).write_text("{}")
    assert load() == read_rows()
    assert card_counts() == [6, 0, 4, 2, 32]
    parsed = DatasetCard.load(README)
    assert sorted(parsed.data.to_dict()) == ["configs", "size_categories", "tags"]
    assert parsed.data.size_categories == ["n<1K"]
    assert f"name: {jobs.model.name}\n" in parsed.text and str(jobs.model) not in parsed.text
    assert "temperature: 0.25\n" in parsed.text and "column: prompt\n" in parsed.text


def test_a_hub_model_is_the_base_model_and_any_pinned_setting_is_shown(jobs):
    write_prompts(count=1)
    jobs.run()
    manifest = FOLDER.manifest()
    pinned = manifest.pinned | {"model.revision": "ab" * 20, "sampling.novel": {"a": [1]}}
    parsed = DatasetCard(card_text(replace(manifest, model="org/name", pinned=pinned), None))
    assert parsed.data.base_model == "org/name"
    assert f"revision: {'ab' * 20}\n" in parsed.text and "novel:\n  a:\n  - 1\n" in parsed.text


def test_a_local_dataset_is_named_without_its_path(jobs, tmp_path):
    pytest.importorskip("datasets")
    write_prompts("private/corpus/train.parquet", count=1)
    jobs.run(f"input.dataset={tmp_path}/private/corpus")
    jobs.main("job=report", "output.dir=out")
    assert "dataset: corpus\n" in README.read_text()
    assert "private" not in README.read_text() + Path("out/report.html").read_text()

    manifest = FOLDER.manifest()
    pinned = manifest.pinned | {"input.dataset": "org/name"}
    on_hub = replace(manifest, pinned=pinned, input=replace(manifest.input, commit="ab" * 20))
    origin = origin_of(InputOptions(dataset="org/name"), on_hub.input, {})
    parsed = DatasetCard(card_text(replace(on_hub, origin=origin), None))
    assert "dataset: org/name\n" in parsed.text and parsed.data.source_datasets == ["org/name"]
    assert f"the Hub dataset `org/name`, at revision `{'ab' * 20}`" in parsed.text


def test_users_text_stays_text(jobs):
    template = "---\nlicense: mit\n---\n````\n# <b>{{ prompt }}</b> | ![x](y) \n~~~\n```"
    system, stop = "``` <!-- é", ["\n---\n", "```", "\x00", "<i>"]
    job = {"prompt": {"template": template, "system": system}, "sampling": {"stop": stop}}
    Path("job.yaml").write_text(yaml.safe_dump(job))
    write_prompts(count=1)
    jobs.main("job=job.yaml", *jobs.arguments()[1:])
    parsed = DatasetCard.load(README)
    assert parsed.data.license is None
    markdown = MarkdownIt("commonmark")
    blocks = [token for token in markdown.parse(parsed.text) if token.type == "fence"]
    assert [block.content for block in blocks if block.info == "text"] == [f"{template}\n"]
    shown = {k: v for b in blocks if b.info == "yaml" for k, v in yaml.safe_load(b.content).items()}
    assert (shown["system"], shown["stop"]) == (system, stop)
    assert not any(tag in markdown.render(parsed.text) for tag in ("<b>", "<i>", "<img", "<hr"))


def test_the_cache_of_datasets_hides_no_rows(jobs, load):
    write_prompts(count=6)
    for index in range(3):
        jobs.run("shard.count=3", f"shard.index={index}")
        assert len(load()) == 2 * (index + 1)
        assert (card_counts() is None) == (index < 2)
    Path("out/data/part-00001-000000.parquet").unlink()
    jobs.run("shard.index=0")
    assert (len(load()), card_counts()) == (4, None)
    jobs.run("shard.index=1")
    assert load() == read_rows() and len(load()) == 6
    jobs.run("output.dir=other/out", "input.limit=1")
    assert len(load("other/out")) == 1


def test_a_killed_task_leaves_a_card_for_the_rows_that_it_committed(jobs, load):
    write_prompts()
    job = ["engine.max_requests=2", "output.flush_seconds=0", "drafter=none"]
    process = faults.start(jobs.arguments(*job), faults.stall_after, 12)
    faults.wait_for(lambda: Path("stalled").exists() and FOLDER.parts())
    process.kill()
    faults.finish(process)
    assert load() == read_rows() and card_counts() is None
    jobs.run(*job)
    assert len(load()) == card_counts()[0] == 12


@pytest.mark.parametrize("command", ["job=generate", "job=status", "job=report"])
def test_any_command_on_a_complete_job_mends_its_card(jobs, command):
    write_prompts()
    jobs.run()
    Card(FOLDER, FOLDER.manifest()).mark_unfinished(0)
    shutil.rmtree("out/staging")
    jobs.main(command, *(jobs.arguments()[1:] if "generate" in command else ["output.dir=out"]))
    assert card_counts()[0] == 12


def test_a_slow_task_does_not_leave_its_stale_card_over_the_final_one(jobs, monkeypatch):
    write_prompts()
    jobs.run("shard.count=2", "shard.index=0")
    slow = Card(FOLDER, FOLDER.manifest())
    write = slow._write

    def overtaken(state, counts):
        if counts is None:
            jobs.run("shard.index=1")
            assert card_counts()[0] == 12
        write(state, counts)

    monkeypatch.setattr(slow, "_write", overtaken)
    slow.settle()
    assert card_counts()[0] == 12


def test_only_the_last_task_reads_every_footer(jobs, monkeypatch):
    write_prompts()
    opened, open_part = [], card.open_part
    monkeypatch.setattr(card, "open_part", lambda *a: (opened.append(a[0]), open_part(*a))[1])

    def footers_read(index):
        opened.clear()
        jobs.run("shard.count=6", f"shard.index={index}")
        return len(opened)

    assert [footers_read(index) for index in range(6)] == [1, 1, 1, 1, 1, 6]
    final = README.read_bytes()
    assert footers_read(3) == 0
    assert README.read_bytes() == final


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "# Mine\n",
        lambda text: text.replace("tags:", "license: mit\ntags:"),
        lambda text: f"{text}A note.\n",
        lambda text: "",
    ],
)
def test_a_readme_that_someone_wrote_or_edited_is_left_alone(jobs, edit):
    write_prompts()
    jobs.run("shard.count=2", "shard.index=0")
    README.write_text(theirs := edit(README.read_text()))
    printed = jobs.run("shard.index=1", "output.flush_seconds=0")
    assert printed.count("README.md is not updated: someone else wrote or edited it") == 1
    assert README.read_text() == theirs and len(read_rows()) == 12
    assert os.listdir("out/staging") == []
    README.unlink()
    jobs.run("shard.index=1")
    assert card_counts()[0] == 12


def test_a_card_that_cannot_be_written_costs_no_rows(jobs, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_prompts()
    monkeypatch.setattr(Path, "replace", full)
    assert "No space left" in jobs.run("output.flush_seconds=0")
    assert len(read_rows()) == 12
    assert not README.exists() and os.listdir("out/staging") == []


def test_counts_cover_streams_kept_rows_and_parts_without_our_footer(jobs):
    pytest.importorskip("datasets")
    Path("corpus").mkdir()
    rows = (json.dumps({"prompt": prompt}) for prompt in ("a", None, "c"))
    Path("corpus/train.jsonl").write_text("\n".join(rows))
    job = ["input.dataset=corpus", "sampling.ignore_eos=true"]
    jobs.run(*job)
    assert card_counts() == [3, 0, 2, 1, 16]
    jobs.run(*job, "output.keep_from=out", "output.redo=error", "output.dir=again")
    assert card_counts("again") == [3, 0, 2, 1, 16, 2]
    (part,) = FOLDER.parts()
    pq.write_table(pq.read_table(part).replace_schema_metadata(), part)
    README.unlink()
    jobs.run(*job)
    assert card_counts() == [3, 0, 2, 1, 16]


@pytest.mark.parametrize("path", ["out", "out/data", "out/**/*.parquet"])
def test_a_folder_with_a_card_and_a_report_is_another_jobs_input(jobs, path):
    write_prompts()
    jobs.run()
    jobs.main("job=report", "output.dir=out")
    jobs.run(f"input.path={path}", "output.dir=next")
    assert sorted(row["id"] for row in read_rows("next")) == list(range(12))


def test_the_card_names_its_source_and_the_jobs_upstream_without_their_paths(jobs, tmp_path):
    write_prompts("private/corpus/a.parquet", count=2)
    jobs.run(f"input.path={tmp_path}/private/corpus", "output.dir=private/first")
    text = Path("private/first/README.md").read_text()
    assert "The input is `corpus`, 2 rows in 1 file (`a.parquet`)." in text
    jobs.run(f"input.path={tmp_path}/private/first/data/*.parquet", "output.dir=private/second")
    shutil.rmtree("private/first")
    jobs.run("input.path=private/second")
    jobs.main("job=export", "output.dir=out", "export.format=jsonl")
    day, model = FOLDER.manifest().created.date(), jobs.model.name
    for text in (README.read_text(), Path("out/export/README.md").read_text()):
        assert "The input is `second`" in text and "private" not in text
        assert f"| 1 | `second` | {day} | `{model}` | `first` |\n| 2 | `first` |" in text
        assert "| `input_completion` | `string` | From the input |" in text
        assert "| `acceptance_histogram` | `list<int32>` | Slot j" in text


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("https://me:secret@host/secret/in.jsonl?signature=se/cret#secret", "in.jsonl"),
        ("s3://key:secret@bucket", None),
        ("zip://secret/*.jsonl::s3://secret/in.zip", "in.zip"),
        ("/secret/corpus/", "corpus"),
        (".", None),
        ("hf://datasets/org/name@main/data/*.parquet", "org/name"),
    ],
)
def test_a_source_has_no_folder_host_or_credential(path, source):
    origin = origin_of(InputOptions(path=path), InputPlan(pa.schema([]), ()), {})
    assert origin == Origin(source, on_hub=path.startswith("hf://"))


def test_a_columns_name_stays_text_in_its_cell():
    names = ["a|b", "`<b>`", "x\\|<i>", "two\nlines", " ", "![x](y)"]
    text = markdown.table(["name", "n"], ([markdown.code(name), "1"] for name in names))
    page = MarkdownIt("commonmark").enable("table").render(text)
    cells = re.findall(r"<td><code>(.*)</code></td>\n<td>1</td>", page)
    assert [html.unescape(cell) for cell in cells] == [n.replace("\n", "\\n") for n in names]
    assert not any(tag in page for tag in ("<b>", "<i>", "<img"))
