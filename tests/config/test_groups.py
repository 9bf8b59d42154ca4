"""The user's own config groups and defaults lists, `~key`, `+key` and `--cfg job`."""

from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from batchspec import BatchspecError
from batchspec.config.command_line import CommandLine
from batchspec.config.shipped import CONF

FILES = {
    "job/answer": "# @package _global_\ndefaults: [{/model: small}, _self_]\nsampling: {n: 2}",
    "job/longer": "# @package _global_\ndefaults: [answer, {override /model: large}]\n"
    "sampling: {max_tokens: 9}",
    "job/first": "# @package _global_\ndefaults: [_self_, {/model: small}, {optional /site: x}]\n"
    "model: {name: mine, dtype: float16}",
    "job/paired": "# @package _global_\ndefaults: [{/model: small}, {/sampling: '${model}'}]",
    "job/moved": "# @package _global_\ndefaults: [{/presets@sampling: cold}]",
    "model/small": "name: small-model\nrevision: v1",
    "model/large": "name: large-model",
    "sampling/small": "top_k: 5",
    "sampling/greedy": "temperature: 0\nn: 1",
    "presets/cold": "temperature: 0.1",
    "experiment/fast": "# @package _global_\ndefaults: [{override /drafter: suffix}]\n"
    "output: {dir: 'out/${sampling.n}'}",
    "launcher/h100": "defaults: [slurm]\npartition: h100\noptions: {qos: low}",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(**{f"conf/{name}": text for name, text in FILES.items()})


def write(**files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.yaml").write_text(text)


def settings(*arguments):
    (only,) = CommandLine.parse(["--config-dir", "conf", *arguments]).runs().values()
    return only


@pytest.mark.parametrize(
    "line",
    [
        "job=answer",
        "job=answer model=large",
        "job=answer ~model",
        "job=answer +sampling=greedy sampling.n=3",
        "job=answer +experiment=fast",
        "job=answer +experiment=fast drafter=none",
        "job=longer",
        "job=longer model=small",
        "job=first",
        "job=paired",
        "job=moved",
        "job=demo +model=large",
        "launcher=h100 +launcher.options.constraint=ib",
    ],
)
def test_groups_compose_as_they_do_in_hydra(line):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose(
            "config", [f"hydra.searchpath=['{Path('conf').absolute()}']", *line.split()]
        )
    assert settings(*line.split()) == OmegaConf.to_container(config, resolve=True)


def test_text_in_a_groups_file_stays_text():
    write(
        **{
            "conf/prompt/pay": "template: 'Pay ${{ price }}, or ${x} or ${'",
            "conf/sampling/vote": "choices: [yes, no, 007]\nstop: ['${', '???']",
        }
    )
    composed = settings("+prompt=pay", "+sampling=vote")
    assert composed["prompt"]["template"] == "Pay ${{ price }}, or ${x} or ${"
    assert composed["sampling"]["choices"] == ["yes", "no", "007"]
    assert composed["sampling"]["stop"] == ["${", "???"]


def test_a_job_file_inherits_from_its_folder_and_the_config_dir():
    write(
        **{
            "my jobs, é/base": "drafter: {kind: model, name: d}\nsampling.columns: {seed: id}",
            "my jobs, é/child": "defaults: [base, {model: large}]\ndrafter: none\n"
            "launcher: h100\nsampling.columns: {n: count}",
        }
    )
    composed = settings("job=my jobs, é/child.yaml")
    assert composed["model"]["name"] == "large-model"
    assert composed["drafter"] == {"kind": "none", "name": None, "tokens": "auto"}
    assert (composed["launcher"]["kind"], composed["launcher"]["partition"]) == ("slurm", "h100")
    assert composed["sampling"]["columns"] == {"seed": "id", "n": "count"}
    assert settings("-cd", "my jobs, é", "--config-name=child") == composed


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [{drafter: suffix}, _self_]",
        "defaults: {/drafter: suffix, launcher: none}",
        "# @author me and you\n# @package job\ndrafter: suffix",
        "job: train_drafter\ndefaults: [{override /drafter: suffix}]",
    ],
)
def test_the_looser_forms_of_released_job_files_still_choose_a_drafter(text):
    write(job=text)
    assert settings("job=job.yaml")["drafter"]["kind"] == "suffix"


def test_a_tilde_returns_to_the_default():
    write(job="sampling: {n: 4, stop: [x], columns: {seed: a, n: b}}\ndrafter: {kind: model}")

    def sampling(*arguments):
        section = settings("job=job.yaml", *arguments)["sampling"]
        return section["n"], section["stop"], section["columns"]

    assert sampling("~sampling.stop", "~sampling.n=4") == (1, [], {"seed": "a", "n": "b"})
    assert sampling("~sampling.columns.seed") == (4, ["x"], {"n": "b"})
    assert sampling("sampling.n=2", "~sampling.n", "~sampling.columns") == (1, ["x"], None)
    assert sampling("~sampling", "sampling.n=2") == (2, [], None)
    assert settings("job=job.yaml", "~drafter")["drafter"]["kind"] == "auto"


def test_a_variable_is_a_key_that_a_setting_interpolates():
    write(
        job="run: a\nunused_here: ???\noutput.dir: out/${run}\ninput.path: ${unused_here}",
        **{"conf/corpus/wiki": "path: wiki.parquet\nlanguage: en"},
    )
    composed = settings("job=job.yaml", "run=b", "+corpus=wiki", "input.path=${corpus.path}")
    assert (composed["output"]["dir"], composed["input"]["path"]) == ("out/b", "wiki.parquet")
    assert composed.keys() == settings().keys()
    assert settings("+run=c", "output.dir=${run}")["output"]["dir"] == "c"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+run=a", "sets run, which is not a setting"),
        ("+run=a prompt.system=${run}", "sets run, which is not a setting"),
        ("run=a output.dir=${run}", "to add it, write +run="),
        ("~sampling.temprature", "Did you mean sampling.temperature"),
        ("job=answer ~sampling.n=3", "the value is 2"),
        ("~sampling.columns.seed", "removes nothing"),
        ("model=large", "use +model=large"),
        ("job=answer model=huge", "model must be one of large, small, not 'huge'"),
        ("launcher=a100", "one of h100, local, none, slurm"),
        ("launcher=h100 launcher.devices=auto", "does not apply to launcher=slurm"),
        ("+sampling=typo", "conf/sampling/typo.yaml sets sampling.tpo_k"),
        ("drafter=eagle", "conf/drafter/eagle.yaml has the name of batchspec's own"),
        ("job=loop.yaml", "form a cycle"),
        ("job=lost.yaml", "In 'lost.yaml': Could not load 'nowhere'"),
        ("job=plugin.yaml", "remove hydra/launcher from the defaults list"),
        ("hydra.run.dir=x", "Hydra's own settings do not apply"),
        ("--config-dir nowhere", "nowhere is not a folder"),
        ("--config-name nothing", "no --config-dir holds the config nothing"),
        ("--cfg hydra", "choose from 'job'"),
        ("--resolve", "only to --cfg job"),
    ],
)
def test_a_mistake_is_named(line, message):
    write(
        loop="defaults: [loop]",
        lost="defaults: [nowhere]",
        plugin="defaults: [{override hydra/launcher: submitit_slurm}]",
        **{"conf/sampling/typo": "tpo_k: 1", "conf/drafter/eagle": "kind: eagle"},
    )
    with pytest.raises(BatchspecError) as refusal:
        settings(*line.split())
    assert message in str(refusal.value)


def test_cfg_prints_a_job_file_that_means_the_same_and_runs_nothing(jobs):
    write(
        job=r"""
prompt: {template: "Résumé ${x}:\n{{ a }}\x85 ", system: '007'}
sampling: {stop: ["\n\n", "${"], json_schema: {enum: ['1e3', 1e3, 'no']}}
output.dir: out/\${a}/${sampling.n}
"""
    )
    printed = jobs.main("job=job.yaml", "launcher=slurm", "--cfg", "job", "--resolve")
    assert "Résumé" in printed and not Path("out").exists()
    write(copy=printed)
    assert settings("job=copy.yaml") == settings("job=job.yaml", "launcher=slurm")
    section = yaml.safe_load(jobs.main("-c", "job", "-p", "shard", "shard.count=3"))
    assert section == {"shard": {"index": None, "count": 3, "offset": 0}}
