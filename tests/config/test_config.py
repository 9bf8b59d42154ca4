import json
import os
from pathlib import Path

import pytest

from batchspec import BatchspecError
from batchspec.config.compose import compose_settings
from batchspec.config.job_file import job_file_text
from running import write_prompts


@pytest.fixture
def job_file(tmp_path):
    def settings(text, *overrides):
        path = tmp_path / "my job, é.yaml"
        path.write_text(text)
        return compose_settings([f"job={path}", *overrides])

    return settings


def test_the_command_line_beats_the_job_file_which_beats_the_defaults(job_file):
    settings = job_file("sampling: {n: 2, seed: 3, min_p: 1e-2}\noutput.dir: o", "sampling.n=4")
    chosen = [settings["sampling"][key] for key in ("n", "seed", "min_p", "max_tokens")]
    assert (chosen, settings["output"]["dir"]) == ([4, 3, 0.01, 1024], "o")
    assert settings["drafter"] == {"kind": "auto", "name": None, "tokens": "auto"}


@pytest.mark.parametrize(
    "text",
    [
        "drafter: {kind: model, name: small}",
        "drafter: model\ndrafter.name: small",
        "# @package _global_\ndefaults: [{override /drafter: model}]\ndrafter: {name: small}",
    ],
)
def test_a_drafter_on_the_command_line_discards_the_files_block(job_file, text):
    assert job_file(text, "drafter.tokens=2")["drafter"] == {
        "kind": "model",
        "name": "small",
        "tokens": 2,
        "top_k": 1,
        "depth": "auto",
        "suffix": False,
    }
    assert job_file(text, "drafter=none")["drafter"] == {
        "kind": "none",
        "name": None,
        "tokens": "auto",
    }


def test_paths_interpolate_and_prompts_do_not(job_file, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    text = (
        "output: {dir: '${oc.env:SCRATCH}/s${sampling.seed}'}\nprompt: {system: 'Pay ${x} or ${'}"
    )
    settings = job_file(text, r'prompt.template="${{ price }} \${y}"')
    assert settings["output"]["dir"] == "/scratch/s0"
    assert settings["prompt"]["system"] == "Pay ${x} or ${"
    assert settings["prompt"]["template"] == "${{ price }} ${y}"


def test_yaml_dates_stay_text_and_leading_zeros_are_decimal(job_file, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    settings = job_file("model: {revision: 2024-13-01}\nsampling: {seed: 010}", "input.path=~/a")
    assert (settings["model"]["revision"], settings["sampling"]["seed"]) == ("2024-13-01", 10)
    assert settings["input"]["path"] == "/home/me/a"


def test_an_output_folder_that_cannot_exist_is_refused_not_retried(jobs):
    write_prompts()
    for folder in ("in.parquet/out", "x" * 300, "/proc/no/out"):
        assert "error: " in jobs.run(f"output.dir={folder}", status=2)


def test_text_that_looks_like_a_number_or_holds_a_newline():
    settings = compose_settings(
        ["output.dir=007", "model.revision=1e10", 'sampling.stop=["\n\n",END]']
    )
    assert (settings["output"]["dir"], settings["model"]["revision"]) == ("007", "1e10")
    assert settings["sampling"]["stop"] == ["\n\n", "END"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.temprature=1", "Did you mean sampling.temperature"),
        ("+max_tokens=1", "or sampling.max_tokens?"),
        ("model=gpt2", "Use model.name"),
        ("sampling.top_p=high", "sampling.top_p must be above 0"),
        ("model.dtype=bf16", "one of auto, bfloat16"),
        ("drafter=ngram", "drafter must be one of assistant, auto, dflash, eagle"),
        ("drafter=ngram", "not 'ngram'. The nearest is drafter=suffix"),
        ("drafter=model", "set drafter.name"),
        ("drafter.name=x", "use drafter=assistant|dflash|eagle|glide|model"),
        ("drafter.tokens=64", "from 1 to 63"),
        ("engine.max_requests=0", "engine.max_requests must be auto or"),
        ("output.flush_seconds=soon", "output.flush_seconds must be a number"),
        ("input.split=test", "input.split applies"),
        ("input.path=missing.parquet", "missing.parquet"),
        ("prompt.column=text", "columns are ['id', 'prompt']. Set prompt.column"),
        ("prompt.column=id", "holds int64"),
        ("prompt.template_file=missing.jinja", "cannot read prompt.template_file"),
        ("job=generat", "neither a file that exists nor one of"),
        ("--shuffle", "expected key=value"),
        ("my_job.yaml", "Write job=my_job.yaml"),
        ("--output.dir=out", "Write output.dir=VALUE"),
        ("--max-model-len=99", "prompt.truncate shortens"),
        ("--temperature", "Did you mean sampling.temperature"),
        ("engine.tensor_parallel_size=2", "Use engine.gpus"),
        ("output.overwrite=true", "delete its output.dir"),
        ("model.name=./missing", "there is no model folder ./missing"),
        ("model.name=in.parquet", "is a file; a model is a folder"),
        ("prompt.template=in.parquet", "set prompt.template_file=in.parquet"),
        ('prompt.template="{{ Some Text }}"', 'write {{ row["Some Text"] }}'),
        ('prompt.template="{{ row["Some Text"] }}"', r"write \" for a quote"),
        ("prompt.template=Say {text}", "Quote it for Hydra"),
        ("sampling.choices=a,b", "write 'sampling.choices=[a,b]'. A sweep needs --multirun"),
        ("prompt.system=a, b", "Quote it for Hydra"),
        ("prompt.system=résumé", "Quote it for Hydra"),
        ("input.path=date=1/x.parquet", "Quote it for Hydra"),
        ("output.dir=${nowhere}", "For a literal ${"),
        (r'sampling.stop=["\n"]', "stays two characters"),
    ],
)
def test_a_mistake_gets_a_short_message_before_any_model_loads(jobs, override, message):
    write_prompts()
    printed = jobs.run("model.name=.", override, status=2)
    assert message in printed
    assert printed.count("\n") == 1
    assert os.listdir() == ["in.parquet"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampling: {stop: [no]}", "Put it in quotes"),
        ("sampling: {n: 1}\nsampling: {seed: 2}", "sampling is set twice"),
        ("sampling: {n: 1}\nsampling.n: 2", "sampling.n is set twice"),
        ("samplng: {n: 1}", "Did you mean sampling.n"),
        ("sampling: {seed: 0x_}", "cannot read the job file"),
        ("prompt:\n  template: {{ text }} again", "Put a template in quotes"),
        (r'output.dir: "a\0b"', "output.dir holds a NUL"),
        ("- a list", "must hold a mapping"),
        ("model: !!python/object/apply:os.getcwd []", "cannot read the job file"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(jobs, text, message):
    Path("job.yaml").write_text(text)
    assert message in jobs.main("job=job.yaml", status=2)


@pytest.mark.parametrize("pair", [("job.yaml", "status"), ("status", "job.yaml")])
def test_a_second_job_does_not_silently_replace_the_first(jobs, pair):
    Path("job.yaml").write_text("output.dir: out")
    assert "command=preview" in jobs.main(*(f"job={job}" for job in pair), status=2)


def test_a_quote_can_be_escaped_as_the_message_says():
    settings = compose_settings([r'prompt.template="{{ row[\"Some Text\"] }}"'])
    assert settings["prompt"]["template"] == '{{ row["Some Text"] }}'


def test_a_prompt_that_probably_lacks_the_rows_text_draws_a_warning(jobs):
    write_prompts()
    printed = jobs.run("command=preview", "prompt.template=Hi", 'prompt.system="On {{ prompt }}"')
    assert "names no column" in printed and "the model will read {{ prompt }}" in printed
    assert "names no column" not in jobs.run("command=preview", 'prompt.template="{{ id }}"')


def test_a_spreadsheet_is_named_as_one(jobs):
    Path("in.xlsx").touch()
    assert "save the sheet as CSV" in jobs.run("input.path=in.xlsx", status=2)


def test_a_trial_grows_into_the_whole_job_as_the_messages_say(jobs):
    write_prompts(count=5)
    printed = jobs.run("input.limit=2", "sampling.ignore_eos=true")
    assert "complete in out/data: 2 rows, of which 2 were cut off at the token limit" in printed
    assert "with output.keep_from=out output.redo=error" in jobs.run(status=2)
    assert "that job's folder is out" in jobs.run("output.dir=out/data", status=2)
    keeping = ("output.keep_from=out", "output.redo=error", "sampling.ignore_eos=true")
    printed = jobs.run(*keeping, "output.dir=all")
    assert "2 of 5 rows are done" in printed and "5 rows, of which 5 were cut off" in printed
    write_prompts(count=6)
    printed = jobs.run(*keeping, "output.dir=more", status=2)
    assert "read another input: the content of in.parquet differs" in printed


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("choices=[yes,no]", ["yes", "no"]),
        ("choices=[1, 007,1.50,true,null]", ["1", "007", "1.50", "true", "null"]),
        (
            """choices=[très bien,"a, b",' c',don't,${x}]""",
            ["très bien", "a, b", " c", "don't", "${x}"],
        ),
        (r"regex=\(\d{2,3}\)|[a-z]+\${2}\\", r"\(\d{2,3}\)|[a-z]+\${2}\\"),
        (r'regex="\d, \w"', r"\d, \w"),
        ("regex=[01]", "[01]"),
        ('json_schema={"$ref": "#/${x}"}', '{"$ref": "#/${x}"}'),
        ("json_schema=s${sampling.seed}.json", "s0.json"),
        ("logit_bias={13: -100}", {13: -100}),
        ('logit_bias={"13": -100}', {"13": -100}),
    ],
)
def test_structures_on_the_command_line_keep_their_text(text, value):
    assert compose_settings([f"sampling.{text}"])["sampling"][text.partition("=")[0]] == value


def test_structures_in_a_job_file_keep_their_text_and_so_does_a_launchers_copy(job_file):
    settings = job_file(r"""
sampling.choices: [yes, No, 007, 1.50, null, '${x}']
sampling:
  regex: \${2}\d+ ${x}
  json_schema:
    $defs: {on: {enum: [yes, 007, 12:30, 7, 1e3, true, null, "1"], pattern: '^\${'}}
    properties: {2: {$ref: "#/$defs/on"}, 1: False}
""")
    sampling = settings["sampling"]
    assert sampling["choices"] == ["yes", "No", "007", "1.50", "null", "${x}"]
    assert sampling["regex"] == r"\${2}\d+ ${x}"
    enum = ["yes", "007", "12:30", 7, 1000.0, True, None, "1"]
    assert sampling["json_schema"] == {
        "$defs": {"on": {"enum": enum, "pattern": r"^\${"}},
        "properties": {"2": {"$ref": "#/$defs/on"}, "1": False},
    }
    assert job_file(job_file_text(settings)) == settings


def test_an_entry_joins_a_mapping_and_a_whole_mapping_replaces_it(job_file):
    key = "prompt.chat_template_kwargs"
    text = f"{key}: {{a: '${{x}}', b: true}}\n{key}.c: 1"
    joined = job_file(text, f"{key}.b=false")["prompt"]["chat_template_kwargs"]
    assert joined == {"a": "${x}", "b": False, "c": 1}
    assert job_file(text, f"{key}={{d: 2}}")["prompt"]["chat_template_kwargs"] == {"d": 2}


def test_a_job_file_from_json_dumps_keeps_its_emoji_and_exponents(tmp_path):
    job = {"prompt": {"system": "Hi 😀"}, "sampling": {"stop": ["😀"], "logit_bias": {"5": -1e-5}}}
    (path := tmp_path / "job.yaml").write_text(json.dumps(job))
    settings = compose_settings([f"job={path}"])
    assert all(job[block].items() <= settings[block].items() for block in job)
    path.write_text("sampling.logit_bias: {5: -1e2}")
    assert compose_settings([f"job={path}"])["sampling"]["logit_bias"] == {5: -100}
    path.write_text(json.dumps({"prompt": {"system": "\ud83d"}}))
    with pytest.raises(BatchspecError, match="half of a surrogate pair"):
        compose_settings([f"job={path}"])
    with pytest.raises(BatchspecError, match="not valid UTF-8"):
        compose_settings(["prompt.system='caf\udce9'"])
