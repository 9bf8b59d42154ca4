"""`model.name` on a loopback mock of the Hub."""

import hashlib
import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest
from huggingface_hub import constants, snapshot_download

from batchspec.core.checkpoint import Checkpoint
from running import texts, write_prompts
from servers import DROP, FileServer
from tiny_models import save_model


class ModelHub(FileServer):
    """Holds one model, `org/model`."""

    def __init__(self):
        super().__init__()
        self.commits = {}

    def commit(self, folder):
        self.main = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def answer(self, path):
        route = r"(?:/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        call, revision, name = match.groups()
        commit = self.main if revision in (None, "main") else revision
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if call == "resolve":
            return 200, headers | {"ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]
        oids = {n: hashlib.sha1(content).hexdigest() for n, content in files.items()}
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files]
        info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return 200, headers, json.dumps(tree if call == "tree" else info).encode()


@pytest.fixture
def hub():
    server = ModelHub()
    yield server
    server.close()


def test_a_job_survives_429_and_asks_for_its_model_once(jobs, hub, tmp_path):
    def run(*overrides, **env):
        env = (
            os.environ
            | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": "0"}
            | env
        )
        subprocess.run(jobs.command("model.name=org/model", *overrides), env=env, check=True)

    write_prompts()
    jobs.run("output.dir=expected")
    hub.commit(jobs.model)
    hub.busy["/api/models/org/model"] = [429, 429]
    run("shard.count=2", "shard.index=0")
    assert hub.busy["/api/models/org/model"] == []

    hub.commit(save_model(tmp_path / "retrained", seed=3))
    hub.requests.clear()
    run("shard.index=1")
    run("output.dir=offline", HF_HUB_OFFLINE="1")
    assert [path for path in hub.requests if "org/model" in path] == []
    assert texts() == texts("offline") == texts("expected")


# The Hub's client reads its settings on import, so each run needs a process of its own.
WITHOUT_WAITS = """
import runpy, time
time.sleep = lambda seconds: None
runpy.run_module("batchspec", run_name="__main__")
"""


def preview(hub, name="org/model", offline="0"):
    env = {k: v for k, v in os.environ.items() if not re.match("HF_|.*_PROXY", k.upper())}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": "cache", "HF_HUB_OFFLINE": offline}
    job = ["job=preview", f"model.name={name}", "input.path=in.parquet"]
    command = [sys.executable, "-c", WITHOUT_WAITS, *job]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).count("trying again")


def test_a_cache_without_the_repositorys_subfolders_loads_offline(hub, tiny, tmp_path):
    hub.commit(tiny)
    hub.commits[hub.main]["original/params.json"] = b"{}"
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)}
    download = "import huggingface_hub as h; h.snapshot_download('org/model', ignore_patterns='o*')"
    find = "from batchspec.core.checkpoint import Checkpoint; print(Checkpoint.find('org/model'))"
    subprocess.run([sys.executable, "-c", download], env=env | {"HF_HUB_OFFLINE": "0"}, check=True)
    found = subprocess.check_output([sys.executable, "-c", find], env=env | {"HF_HUB_OFFLINE": "1"})
    assert hub.main in found.decode()


def test_a_models_named_chat_templates_are_fetched(hub, tiny, tmp_path, monkeypatch):
    hub.commit(tiny)
    hub.commits[hub.main]["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    hub.commits[hub.main]["onnx/chat_template.jinja"] = b"unwanted"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    download = partial(snapshot_download, endpoint=hub.url)
    monkeypatch.setattr("batchspec.core.checkpoint.snapshot_download", download)
    found = Checkpoint.find("org/model")
    assert found.tokenizer().chat_template["tool_use"] == "{{ tools }}"
    assert not (found.folder / "onnx").exists()
    assert Checkpoint.cached("org/model", hub.main, found.small_files()) == found


def test_a_dropped_connection_is_retried(jobs, hub):
    write_prompts()
    hub.commit(jobs.model)
    hub.busy["/api/models/org/model"] = [DROP] * 2
    assert preview(hub) == (0, 2)


def test_an_unreachable_hub_exits_75_and_what_waiting_cannot_fix_exits_2(jobs, hub):
    write_prompts()
    assert preview(hub, "org/other") == (2, 0)
    assert preview(hub, offline="1") == (2, 0)
    hub.close()
    assert preview(hub) == (75, 8)
