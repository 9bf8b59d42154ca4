"""`model.name` on a loopback mock of the Hub."""

import hashlib
import json
import os
import re
import subprocess

import pytest

from running import texts, write_prompts
from servers import FileServer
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
