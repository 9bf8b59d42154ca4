"""Exactly one output row for each input row and sample, whatever stops the job."""

import json
import os
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faults
from batchspec.engine.runtime import Runtime
from batchspec.output import durable
from cards import card_counts
from running import read_rows, texts, write_prompts
from tiny_models import make_tokenizer, save_model

# Two requests at a time, so that rows finish in several waves and the samples of a row part ways.
JOB = ["sampling.n=3", "engine.max_requests=2", "drafter=none", "sampling.max_tokens=4"]


@pytest.fixture
def expected(jobs):
    pq.write_table(pa.table({"prompt": ["same", "same", None, "same", "other"]}), "in.parquet")
    jobs.run(*JOB, "output.dir=expected")
    assert len(texts("expected")) == 15
    return texts("expected")


def parts(out="out"):
    return sorted(Path(out, "data").glob("*"))


# Creating the folder and its manifest has 12 kill points, a part 14, and the dataset card after
# each of them 5. So these points cover all three, and a part after a part.
@pytest.mark.parametrize(
    ("fault", "status", "moments"),
    [
        (faults.kill_at, -9, [*range(14), *range(17, 24)]),
        (faults.kill_at, -9, [*range(24, 33), *range(36, 50)]),
        (faults.disk_full_at, 75, [*range(0, 12, 2), *range(17, 31, 2)]),
        (faults.disk_full_at, 0, [12, 31]),
    ],
)
def test_a_fault_before_or_after_any_write_loses_and_repeats_nothing(
    jobs, expected, fault, status, moments
):
    for moment in moments:
        shutil.rmtree("out", ignore_errors=True)
        process = faults.start(jobs.arguments(*JOB, "output.flush_seconds=0"), fault, moment)
        assert faults.finish(process) == status
        jobs.run(*JOB)
        assert texts() == expected, f"moment {moment}"
        assert card_counts() == card_counts("expected"), f"moment {moment}"


def test_many_kills_in_a_row_still_converge(jobs, expected):
    arguments = jobs.arguments(*JOB, "output.flush_seconds=0")
    statuses = []
    while 0 not in statuses:
        statuses.append(faults.finish(faults.start(arguments, faults.kill_at, 25 + len(statuses))))
    assert len(statuses) > 3
    assert texts() == expected
    assert "no row is missing or repeated" in jobs.main("job=status", "output.dir=out")


@pytest.mark.parametrize("flush_seconds", [0, 300])
def test_one_of_two_tasks_on_the_same_shard_loses(jobs, expected, flush_seconds):
    arguments = jobs.arguments(*JOB, f"output.flush_seconds={flush_seconds}")
    tasks = [faults.start(arguments, faults.meet_duplicate, name) for name in "ab"]
    assert sorted(map(faults.finish, tasks)) == [0, 75]
    assert texts() == expected
    assert os.listdir("out/staging") == []


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda n: n.name
)
def test_a_signal_commits_the_finished_rows_even_while_a_step_hangs(jobs, expected, number):
    process = faults.start(jobs.arguments(*JOB), faults.stall_after, 10)
    faults.wait_for(Path("stalled").exists)
    assert parts() == []
    os.kill(process.pid, number)
    assert faults.finish(process) == 75
    assert 0 < len(texts()) < len(expected)
    jobs.run(*JOB, "drafter=suffix", "engine.max_requests=5", "engine.kv_cache_tokens=512")
    assert texts() == expected


def test_a_repeated_signal_does_not_cut_the_ending_short(jobs, expected):
    process = faults.start(jobs.arguments(*JOB), faults.signal_again, signal.SIGUSR2, 10)
    faults.wait_for(Path("stalled").exists)
    os.kill(process.pid, signal.SIGUSR2)
    assert faults.finish(process) == 75
    assert "stopped by SIGUSR2" in Path("out/logs/shard-00000.log").read_text()


def test_finished_rows_are_committed_on_time_while_a_step_hangs(jobs, expected):
    process = faults.start(jobs.arguments(*JOB, "output.flush_seconds=1.5"), faults.stall_after, 10)
    faults.wait_for(parts)
    process.kill()
    assert faults.finish(process) == -9
    assert set(texts()) < set(expected)


def test_a_link_that_nfs_reports_as_failed_is_recognised(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    for text in ("ours", "theirs"):
        (staged := tmp_path / "staged").write_text(text)
        assert durable.publish(staged, tmp_path / "file") == (text == "ours")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["ours"]


def test_a_finished_shard_needs_no_model_and_errors_count_as_done(jobs, expected, monkeypatch):
    jobs.model = shutil.copytree(jobs.model, "model")
    jobs.run(*JOB)
    before = parts()
    monkeypatch.delattr(Runtime, "__init__")
    assert "already complete" in jobs.run(*JOB)
    shutil.rmtree("model")
    assert "already complete" in jobs.run(*JOB)
    assert parts() == before


def test_a_deleted_part_is_generated_again_and_a_damaged_one_is_named(jobs, expected):
    jobs.run(*JOB, "output.flush_seconds=0")
    first, second, *_ = parts()
    first.unlink()
    second.write_bytes(b"broken")
    assert f"{second} is damaged" in jobs.run(*JOB, status=2)
    second.unlink()
    jobs.run(*JOB)
    assert texts() == expected
    assert not first.exists()


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("sampling.seed=1", "sampling.seed was 0 and is now 1"),
        ("sampling.temperature=0.5", "sampling.temperature was 1.0 and is now 0.5"),
        ("sampling.stop=x", "sampling.stop"),
        ("model.dtype=bfloat16", "model.dtype was 'float32'"),
        ("prompt.system=x", "prompt.system"),
        ("prompt.template='{{ prompt }}!'", "prompt.template"),
        ("input.limit=3", "input.limit"),
        ("shard.count=3", "shard.count was 2 and is now 3"),
        ("output.token_ids=true", "output.token_ids"),
        (lambda: write_prompts(count=13), "in.parquet has changed"),
        (lambda: write_prompts(first=1), "in.parquet has changed"),
        (lambda: save_model("model", seed=7), "model.weights has changed"),
        (lambda: make_tokenizer(reverse=True).save_pretrained("model"), "model.tokenizer"),
        (lambda: make_tokenizer("{{ messages }}").save_pretrained("model"), "model.chat_template"),
        (lambda: edit_json("model/config.json", rms_norm_eps=1e-3), "model.config"),
        (
            lambda: edit_json("model/config.json", quantization_config={"bits": 4}),
            "model.quantization",
        ),
        (lambda: edit_json("model/generation_config.json", top_k=5), "sampling.top_k"),
        (lambda: edit_json("model/generation_config.json", eos_token_id=9), "model.eos_token_id"),
    ],
)
def test_a_resume_after_a_change_is_refused_and_names_it(jobs, change, named):
    write_prompts()
    jobs.model = shutil.copytree(jobs.model, "model")
    jobs.run("shard.count=2", "shard.index=0")
    overrides = [change] if isinstance(change, str) else (change(), [])[1]
    for index in (0, 1):
        assert named in jobs.run(*overrides, f"shard.index={index}", status=2)
    assert len(parts()) == 1


def test_a_redo_resumes_only_from_the_same_job_and_for_the_same_reasons(jobs):
    write_prompts(count=2)
    for name in ("old", "other"):
        jobs.run(*JOB, f"output.dir={name}")
    jobs.run(*JOB, "output.keep_from=old", "shard.count=2", "shard.index=0")
    rest = [*JOB, "shard.index=1"]
    assert "output.keep_from was" in jobs.run(*rest, "output.keep_from=other", status=2)
    printed = jobs.run(*rest, "output.keep_from=old", "output.redo=error", status=2)
    assert "output.redo was" in printed
    Path("old").rename("moved")
    jobs.run(*rest, "output.keep_from=moved")
    assert texts() == texts("moved")


def test_a_row_is_kept_once_though_the_earlier_job_repeats_it_or_the_redo_resumes(jobs, expected):
    shutil.copy(*parts("expected"), "expected/data/part-00000-000001.parquet")
    redo = [*JOB, "output.keep_from=expected", "output.redo=error"]
    jobs.run(*redo)
    assert texts() == expected
    _, generated = parts()
    generated.unlink()
    jobs.run(*redo)
    assert texts() == expected


def test_a_resume_is_refused_once_a_processors_chat_template_is_gone(jobs):
    write_prompts(count=2)
    jobs.model = shutil.copytree(jobs.model, Path("model"))
    template = Path("model/chat_template.jinja")
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    jobs.run("shard.count=2", "shard.index=0")
    Path("model/chat_template.json").unlink()
    assert "model.processor_template has changed" in jobs.run("shard.index=1", status=2)


def test_a_resume_is_refused_once_the_template_for_tools_has_changed(jobs):
    write_prompts(count=2)
    jobs.model = shutil.copytree(jobs.model, Path("model"))
    (named := Path("model/additional_chat_templates/tool_use.jinja")).parent.mkdir()
    named.write_text(Path("model/chat_template.jinja").read_text())
    jobs.run("shard.count=2", "shard.index=0")
    named.write_text(f"Tools: {named.read_text()}")
    assert "model.named_templates has changed" in jobs.run("shard.index=1", status=2)


def test_the_model_and_the_input_may_move(jobs):
    write_prompts()
    jobs.run("shard.count=2", "shard.index=0")
    write_prompts("moved/in.parquet")
    copy = shutil.copytree(jobs.model, "copy")
    jobs.run(
        "shard.index=1", "input.path=moved/in.parquet", f"model.name={copy}", "model.dtype=auto"
    )
    assert [row["id"] for row in read_rows()] == list(range(12))


def test_a_run_that_is_refused_pins_nothing(jobs):
    write_prompts()
    jobs.run("engine.kv_cache_tokens=2000000000", "sampling.seed=9", status=2)
    assert not Path("out").exists()


def test_a_folder_of_other_files_or_of_a_later_format_is_left_alone(jobs):
    write_prompts()
    write_prompts("other/data/mine.parquet")
    assert "no manifest.json" in jobs.run("output.dir=other", status=2)
    jobs.run()
    edit_json("out/manifest.json", format_version=99)
    assert "format version 99" in jobs.run(status=2)


def test_a_stream_interrupted_twice_yields_every_row_once(jobs):
    pytest.importorskip("datasets")
    Path("corpus").mkdir()
    rows = (json.dumps({"id": i, "prompt": [5 + i % 200]}) for i in range(5000))
    Path("corpus/train.jsonl").write_text("\n".join(rows))
    job = [
        "input.dataset=corpus",
        "sampling.max_tokens=1",
        "engine.max_requests=100",
        "drafter=none",
    ]
    done = [0]
    for _ in range(2):
        process = faults.start(jobs.arguments(*job), faults.stall_after, 12)
        faults.wait_for(Path("stalled").exists)
        Path("stalled").unlink()
        process.terminate()
        assert faults.finish(process) == 75
        done.append(len(texts()))
    assert done[0] < done[1] < done[2] < 5000
    jobs.main("job=status", "output.dir=out", status=75)
    jobs.run(*job)
    assert [(row["row_index"], row["id"]) for row in read_rows()] == [(i, i) for i in range(5000)]
    jobs.main("job=status", "output.dir=out")
