import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from batchspec.__main__ import main
from batchspec.config.command_line import CommandLine
from running import texts, write_prompts

SEEDS = ("-m", "sampling.seed=1,2,3", "output.dir=out/${sampling.seed}")


@pytest.fixture
def started(monkeypatch):
    """Runs each combination in this process, to save the imports, and lists their commands."""
    commands = []

    def start(command):
        commands.append(command)
        return SimpleNamespace(wait=lambda: main(command[3:]))

    monkeypatch.setattr("batchspec.cli.multirun.subprocess", SimpleNamespace(Popen=start))
    return commands


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("sampling.n=1, 4", [1, 4]),
        ("sampling.seed=range(0,5,2)", [0, 2, 4]),
        ("sampling.top_p=choice(0.5,1e-1)", [0.5, 0.1]),
        ("model.revision=1.10,007,null", ["1.10", "007", None]),
        ("""prompt.system="a, b",'${x}, "c"'""", ["a, b", '${x}, "c"']),
        ('prompt.template="Say, {{ a }}, (b"', ["Say, {{ a }}, (b"]),
        (r"prompt.system=a\, b", ["a, b"]),
        ("sampling.stop=[a,b]", [["a", "b"]]),
        ('sampling.stop=[a,b],["],"]', [["a", "b"], ["],"]]),
        ("sampling.choices=[don't,très bien]", [["don't", "très bien"]]),
        (r"sampling.regex=\d{2,4},[a,b]", [r"\d{2,4},[a,b]"]),
        ("sampling.regex=range(1,3)", ["range(1,3)"]),
        ('sampling.regex="a,b","c"', ["a,b", "c"]),
        ('sampling.json_schema={"enum": [1, "},"]}', ['{"enum": [1, "},"]}']),
        ("sampling.logit_bias={1: 2, 3: 4},{5: 6}", [{1: 2, 3: 4}, {5: 6}]),
        ("output.dir=${oc.env:NO_SUCH_VARIABLE,here}", ["here"]),
    ],
)
def test_only_the_outer_commas_sweep(argument, values):
    section, name = argument.partition("=")[0].split(".")
    runs = CommandLine.parse(["--multirun", argument]).runs()
    assert [settings[section][name] for settings in runs.values()] == values


def test_jobs_and_groups_sweep_and_name_their_folders(jobs):
    Path("model").mkdir()
    for name in ("a", "b"):
        Path(f"{name}.yaml").write_text("defaults: [{model: small}]")
    for name in ("small", "large"):
        Path(f"model/{name}.yaml").write_text(f"name: {name}")
    folder = (
        "output.dir=${hydra.job.num}-${hydra:runtime.choices.job}-${hydra:runtime.choices.model}"
    )
    printed = jobs.main("-m", "job=a.yaml,b.yaml", "model=large,small", folder, "--cfg", "job")
    folders = [settings["output"]["dir"] for settings in yaml.safe_load_all(printed)]
    assert folders == ["0-a-large", "1-a-small", "2-b-large", "3-b-small"]
    folder = "output.dir=${hydra:job.override_dirname}"
    runs = CommandLine.parse(
        ["-m", "job=a.yaml", "model=glob(s*)", "sampling.n=1,2", folder]
    ).runs()
    assert [settings["output"]["dir"] for settings in runs.values()] == [
        "model=small,sampling.n=1",
        "model=small,sampling.n=2",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            ["sampling.seed=1,2"],
            "#0 sampling.seed=1 and #1 sampling.seed=2 would both write to out",
        ),
        (["output.dir=out,./out/"], "would both write"),
        (["command=export", "output.dir=a,b", "export.path=x.jsonl"], "its own export.path"),
        (["sampling.n=1,0", "output.dir=o${sampling.n}"], "#1 sampling.n=0: sampling.n must be"),
        (["prompt.system=Hello, world", "output.dir=${hydra:job.num}"], "quotes around each text"),
        (["command=export", "sampling.seed=1,2"], "would both write to out/(openai export)"),
        (["command=estimate", "estimate.hours=1,0"], "#1 estimate.hours=0: estimate.hours must"),
        (["sampling.n=1,,2"], "has an empty value"),
        (["sampling.top_p=interval(0,1)"], "use range"),
    ],
)
def test_a_sweep_is_checked_before_anything_runs(jobs, started, line, message):
    assert message in jobs.run("-m", *line, status=2)
    assert (started, os.listdir()) == ([], [])


def test_each_combination_is_its_own_job_and_resumes(jobs, started):
    write_prompts(count=3)
    jobs.run("sampling.seed=2", "output.dir=alone")
    jobs.run(*SEEDS)
    assert texts("out/2") == texts("alone") != texts("out/1")
    for part in Path("out/2/data").iterdir():
        part.unlink()
    assert "unfinished: #1 sampling.seed=2." in jobs.run(*SEEDS, "command=status", status=75)
    assert jobs.run(*SEEDS).count("is already complete") == 2
    assert texts("out/2") == texts("alone")


def test_a_refused_combination_does_not_stop_the_others(jobs, started):
    write_prompts(count=1)
    printed = jobs.run("-m", "prompt.column=x,prompt", "output.dir=${prompt.column}", status=2)
    assert "refused, for the reasons above: #0 prompt.column=x\n" in printed
    assert len(texts("prompt")) == 1


def test_a_signal_reaches_the_running_combination_and_no_other_starts(jobs, monkeypatch):
    popen, children = subprocess.Popen, []

    def start(command):
        children.append(popen(["sh", "-c", f"kill -USR1 {os.getpid()}; exec sleep 60"]))
        return children[-1]

    monkeypatch.setattr("batchspec.cli.multirun.subprocess", SimpleNamespace(Popen=start))
    assert "unfinished: #0 sampling.seed=1; #1" in jobs.run(*SEEDS, status=75)
    assert [child.returncode for child in children] == [-signal.SIGUSR1]


def test_combinations_run_as_real_processes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", "job=status", "output.dir=a,b"]) == 2
    printed = capfd.readouterr().err
    assert "a holds no job" in printed and "b holds no job" in printed
