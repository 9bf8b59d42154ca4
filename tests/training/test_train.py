"""`job=train_drafter`, from an output folder to a head that the engine loads."""

import json
import os
import subprocess
import sys
from itertools import count, zip_longest
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from batchspec.training import eagle3, fit, teacher
from batchspec.training.windows import split
from running import read_rows, texts, write_prompts
from tiny_models import make_model, make_tokenizer, save_model, save_reciter

SAMPLED = ["sampling.temperature=0.05", "sampling.top_p=0.9", "sampling.max_tokens=24"]


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """Small weights make a model whose next token depends mostly on its last."""
    rope = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    settings = {"num_hidden_layers": 6, "initializer_range": 0.04, "rope_parameters": rope}
    return save_model(tmp_path_factory.mktemp("predictable"), **settings)


@pytest.fixture(autouse=True)
def an_update_takes_a_second(monkeypatch):
    """So that what a head learns does not depend on the machine's speed."""
    clock = count(0, 0.5)  # it is read twice an update
    monkeypatch.setattr(fit, "time", SimpleNamespace(monotonic=lambda: next(clock)))


def train(jobs, *overrides, status=0):
    given = ["input.path=out", "output.dir=head", "train.minutes=0.02", "model.dtype=float32"]
    return jobs.main("job=train_drafter", *given, *overrides, status=status)


def transcripts(model):
    folder = OutputFolder(Path("out"))
    reader = TranscriptReader(folder, folder.manifest(), AutoTokenizer.from_pretrained(model))
    return sorted(reader.read(10**6, None), key=lambda t: (t.row_index, t.sample_index))


# The last layer, which GLIDE reads, slides in the one and has no RoPE in the other.
OTHER_FAMILIES = {
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 3, "tie_word_embeddings": False},
    "smollm3": {"no_rope_layer_interval": 4, "pad_token_id": 0, "tie_word_embeddings": False},
}


@pytest.mark.parametrize("family", ["llama", *OTHER_FAMILIES])
@pytest.mark.parametrize("kind", ["eagle", "glide"])
def test_the_engine_accepts_exactly_what_the_trainer_reports(
    jobs, predictable, kind, family, monkeypatch
):
    if family != "smollm3":  # The window is then shorter than a prompt.
        monkeypatch.setattr(eagle3, "WINDOW", 7)
    if family != "llama":
        settings = {"num_hidden_layers": 4, "initializer_range": 0.04} | OTHER_FAMILIES[family]
        model, predictable = make_model(family, **settings), Path("model").resolve()
        for name, weight in model.named_parameters():
            if family == "gemma3_text" and ".post_" in name:  # These set the branches' size.
                weight.data = weight.data / 100 - 1
        model.save_pretrained(predictable)
        make_tokenizer().save_pretrained(predictable)
    jobs.model = predictable
    write_prompts(count=60)
    job = [*SAMPLED, "output.token_ids=true", "engine.max_requests=32"]
    jobs.run(*job, "drafter=none")
    printed = train(jobs, f"drafter={kind}", "train.minutes=2", "engine.kv_cache_tokens=1024")
    report = json.loads(Path("head/config.json").read_text())["batchspec"]
    assert report["format_version"] == 1 and report["training"]["updates"] == 120
    assert f"acceptance length {report['held_out']['mean_acceptance_length']:.2f}" in printed
    assert report["held_out"]["mean_acceptance_length"] > 1.5

    jobs.run(*job, f"drafter={kind}", "drafter.name=head", "drafter.tokens=4", "output.dir=again")
    assert texts("again") == texts("out")
    rows, held_out = read_rows("again"), split(transcripts(predictable))[1]
    histograms = (rows[transcript.row_index]["acceptance_histogram"] for transcript in held_out)
    engine = [sum(steps) for steps in zip_longest(*histograms, [0] * 5, fillvalue=0)]
    assert engine == report["held_out"]["acceptance_histogram"]


def test_an_eagle_head_is_saved_in_specforges_layout(jobs, predictable):
    jobs.model = predictable
    write_prompts()
    jobs.run()
    train(jobs)
    modules = [f"self_attn.{name}_proj" for name in "qkvo"]
    modules += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    modules += ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
    names = {f"midlayer.{module}.weight" for module in modules}
    names |= {"fc.weight", "norm.weight", "lm_head.weight", "d2t", "t2d"}
    assert set(load_file("head/model.safetensors")) == names
    assert sorted(os.listdir("head")) == ["config.json", "model.safetensors"]
    config = AutoConfig.from_pretrained("head")
    assert config.architectures == ["LlamaForCausalLMEagle3"]
    assert (config.layer_types, config.sliding_window) == (["sliding_attention"], 2048)
    assert config.rope_parameters == {"rope_type": "default", "rope_theta": 1e7}
    assert config.eagle_config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 2]


@pytest.mark.parametrize("token_ids", ["true", "false"])
def test_transcripts_are_what_the_model_read_and_wrote(jobs, tmp_path, token_ids):
    tokenizer = make_tokenizer()
    reply = [*tokenizer.encode("stop", add_special_tokens=False), tokenizer.eos_token_id]
    jobs.model = save_reciter(tmp_path / "model", reply)
    rows = [{"completion": "x" * 40 * i} for i in range(1, 4)] + [{"completion": None}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompt = ['prompt.template="Say {{ completion }}!"', "prompt.system=Hi"]
    prompt += ["prompt.truncate=middle", "prompt.max_tokens=100"]
    jobs.run("input.path=in.jsonl", *prompt, "sampling.n=2", f"output.token_ids={token_ids}")
    found = transcripts(jobs.model)
    assert [(t.row_index, t.sample_index) for t in found] == [divmod(i, 2) for i in range(6)]
    for transcript in found:
        asked = "x" * 40 * (transcript.row_index + 1)
        whole = tokenizer.encode(f"[system]Hi<|end|>[user]Say {asked}!<|end|>[assistant]")
        ids = whole if len(whole) <= 100 else whole[:50] + whole[-50:]
        assert transcript.tokens.tolist() == ids + reply
        assert (transcript.prompt_tokens, transcript.capped) == (len(ids), False)


@pytest.mark.parametrize(
    "values", [[3, 40, 0.5], ["text", [1, 2], {"a": 1}], [{"a": 1}, {"a": 2, "b": 1.0}, {"a": 3}]]
)
def test_prompts_are_rebuilt_from_a_column_of_mixed_types(jobs, values):
    Path("in.jsonl").write_text("\n".join(json.dumps({"x": value}) for value in values))
    jobs.run("input.path=in.jsonl", 'prompt.template="{{ x }}"', "prompt.chat=false")
    decode = make_tokenizer().decode
    prompts = [decode(t.tokens[1 : t.prompt_tokens]) for t in transcripts(jobs.model)]
    assert prompts == [v if isinstance(v, str) else json.dumps(v) for v in values]


def test_rows_kept_from_another_prompt_are_left_out_even_if_truncated(jobs):
    write_prompts(count=4)
    cut = ["prompt.truncate=middle", "prompt.max_tokens=10"]
    jobs.run(*cut, "input.limit=2", "output.dir=first")
    jobs.run(*cut, "prompt.system=New", "output.keep_from=first", "output.redo=[]")
    assert [transcript.row_index for transcript in transcripts(jobs.model)] == [2, 3]


def test_a_failed_or_killed_save_can_be_run_again(jobs, monkeypatch):
    write_prompts()
    jobs.run()

    def full_disk(*arguments, **options):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", full_disk)
        assert "No space left" in train(jobs, status=75)
    Path("head/.batchspec-head-killed").mkdir()
    Path("head/model.safetensors").write_text("without its config")
    train(jobs)
    assert "fc.weight" in load_file("head/model.safetensors")


@pytest.mark.parametrize("kind", ["eagle", "glide"])
def test_a_partial_job_trains_a_head_and_resumes_with_it(jobs, kind):
    write_prompts()
    jobs.run("drafter=none", "output.dir=plain")
    jobs.run("shard.count=2", "shard.index=0")
    assert "from 5 rows" in train(jobs, f"drafter={kind}")
    jobs.run("shard.index=1", f"drafter={kind}", "drafter.name=head", "drafter.top_k=2")
    assert texts() == texts("plain")


def test_long_rows_are_cut_into_windows_that_fit_a_batch(jobs):
    write_prompts(count=3)
    jobs.run("sampling.max_tokens=250", "sampling.ignore_eos=true", "output.token_ids=true")
    train(jobs, "engine.kv_cache_tokens=100", "drafter.tokens=2", "train.minutes=0.1")
    report = json.loads(Path("head/config.json").read_text())["batchspec"]
    assert report["training"]["tokens"] <= 6 * 25
    assert len(report["held_out"]["acceptance_histogram"]) == 3


@pytest.mark.parametrize("kind", ["eagle", "glide"])
def test_an_epoch_runs_the_target_once_over_a_long_row(jobs, kind, monkeypatch):
    write_prompts(count=3)
    jobs.run("sampling.max_tokens=201", "sampling.ignore_eos=true", "output.token_ids=true")
    passes, forward = [], teacher.forward

    def counting(target, batch, *rest):
        passes.append(len(batch.tokens))
        return forward(target, batch, *rest)

    monkeypatch.setattr(teacher, "forward", counting)
    # Two rows have eight windows each, and a window is a batch.
    settings = ["engine.kv_cache_tokens=100", "engine.max_requests=1", f"train.minutes={15.9 / 60}"]
    train(jobs, f"drafter={kind}", *settings)
    report = json.loads(Path("head/config.json").read_text())["batchspec"]["training"]
    assert report["tokens"] == 2 * 200
    assert sorted(passes) == sorted(len(t.tokens) for t in transcripts(jobs.model))
    assert report["target_tokens"] == sum(passes[:2])


def test_a_trained_head_is_kept_and_serves_its_target_alone(jobs, tmp_path):
    write_prompts()
    jobs.run()
    train(jobs)
    weights = Path("head/model.safetensors").read_bytes()
    assert "already trained" in train(jobs)
    assert "trained with train.minutes=0.02" in train(jobs, "train.minutes=2", status=2)
    assert Path("head/model.safetensors").read_bytes() == weights

    twin = save_model(tmp_path / "reference", seed=5)  # the same shapes
    use = ["drafter=eagle", "drafter.name=head", "output.dir=second"]
    assert f"it was trained for {jobs.model}" in jobs.run(*use, f"model.name={twin}", status=2)
    assert not Path("second").exists()
    assert "other weights" in train(jobs, f"model.name={twin}", "output.dir=twin-head")
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer(reverse=True))
    assert "another tokenizer" in train(jobs, f"model.name={other}", "output.dir=none", status=2)


def test_the_jobs_own_file_serves_for_training(jobs):
    write_prompts()
    Path("t.jinja").write_text("Count {{ id }}")
    Path("job.yaml").write_text(
        f"model.name: {jobs.model}\ninput.path: in.parquet\nprompt.template_file: t.jinja\n"
        "sampling: {max_tokens: 6, stop: END, temperature: 1}\noutput.token_ids: true\n"
        "engine.kv_cache_tokens: 512\n"
    )
    jobs.main("job=job.yaml", "output.dir=out")
    training = ["command=train_drafter", "train.minutes=0.01", "input.path=out", "output.dir=head"]
    assert "drafter=eagle drafter.name=head" in jobs.main("job=job.yaml", *training)
    assert Path("head/model.safetensors").exists()


def test_a_delimiter_given_by_name_agrees_with_the_job_that_it_ran(jobs):
    Path("in.csv").write_text("id;prompt\n" + "".join(f"{i};row {i}\n" for i in range(12)))
    jobs.run("input.path=in.csv", "input.delimiter=semicolon")
    assert "which has ';'" in train(jobs, "input.delimiter=comma", status=2)
    train(jobs, "input.delimiter=semicolon")


def test_bad_settings_are_refused_before_anything_is_written(jobs):
    write_prompts()
    jobs.run()
    for override, cause in [
        ("input.path=in.parquet", "holds no job"),
        ("input.path=nowhere", "holds no job"),
        ("input.path=null", "input.path is not set"),
        ("input.limit=1", "at least two rows"),
        ("output.dir=out", "give a new folder"),
        (f"output.dir={jobs.model}", "holds another model"),
        ("output.dir=out/data/head", "give a new folder"),
        ("output.dir=in.parquet", "is a file"),
        ("train.minutes=0", "train.minutes must be"),
        ("train.minutes=soon", "train.minutes must be"),
        ("drafter=dflash", "trains drafter=eagle or glide"),
        ("drafter.name=start", "drafter.name does not apply"),
        ("drafter.top_k=4", "drafter.top_k does not apply"),
        ("shard.index=0", "shard.index does not apply"),
        ("launcher=local", "launcher=none"),
        ("sampling.temperature=0.3", "which has 1.0"),
    ]:
        assert cause in train(jobs, override, status=2)
    assert not Path("head").exists()
    assert "only to job=train_drafter" in jobs.run("train.minutes=1", status=2)


def test_the_worked_job_gives_the_plain_jobs_text(jobs):
    write_prompts()
    jobs.run("drafter=none")
    Path("job.yaml").write_text(f"model: {{name: {jobs.model}, dtype: float32}}")
    script = Path(__file__).parents[2] / "jobs" / "own_head.sh"
    settings = ["input.path=in.parquet", "sampling.max_tokens=8", "engine.kv_cache_tokens=512"]
    env = os.environ | {"PYTHON": sys.executable, "FIRST_ROWS": "5", "MINUTES": "0.005"}
    subprocess.run(
        [script, "job.yaml", "run=1, it's", *settings, "drafter.tokens=2"], env=env, check=True
    )
    assert texts("run=1, it's/all") == texts()
    assert read_rows("run=1, it's/all")[:5] == read_rows("run=1, it's/first")
