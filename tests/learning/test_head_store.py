"""Tasks agree through the folder on who trains, and find each other's heads."""

import time
from types import SimpleNamespace

import pytest
import torch

from batchspec.core.errors import BatchspecError
from batchspec.learning import head_store
from batchspec.learning.head_store import LEASE_SECONDS, HeadStore
from batchspec.output.folder import OutputFolder
from batchspec.output.stores.location import locate

CONFIG = {"batchspec": {"held_out": {"acceptance_histogram": [5, 3, 2]}}}
TENSORS = {"fc.weight": torch.arange(6.0)}


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    root = request.getfixturevalue("bucket").url if request.param == "s3" else tmp_path
    folder = OutputFolder(locate(f"{root}/out"))
    folder.create()
    return folder


def tasks(folder, *shards):
    return [HeadStore(folder, shard, lambda: None) for shard in shards]


def test_one_task_trains_until_it_dies_or_gives_up(folder, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(head_store, "time", SimpleNamespace(time=lambda: now[0]))
    first, second, third, third_resumed = tasks(folder, 0, 1, 2, 2)
    assert first.claim() and not second.claim()
    now[0] += LEASE_SECONDS - 1
    first.renew()
    now[0] += LEASE_SECONDS - 1
    assert not second.claim()
    now[0] += 2
    assert second.claim() and not third.claim()
    second.release()
    assert third.claim() and third_resumed.claim()

    assert first.find() is None
    third_resumed.save(CONFIG, TENSORS)
    third_resumed.release()
    now[0] += 2 * LEASE_SECONDS
    assert not second.claim()
    assert (head := first.find()).histogram == [5, 3, 2]
    assert torch.equal(first.load(head).tensors["fc.weight"], TENSORS["fc.weight"])


def test_every_task_sees_a_recorded_failure(folder):
    first, second = tasks(folder, 0, 1)
    assert first.claim()
    second.record_failure()
    assert second.failed_attempt() is None
    first.record_failure()
    assert second.failed_attempt() == "1"


def test_of_two_tasks_that_claim_at_once_one_wins(folder, monkeypatch):
    first, second = tasks(folder, 0, 1)
    monkeypatch.setattr(second, "_attempts", list)  # It listed the folder before the other claimed.
    assert first.claim() and not second.claim()


@pytest.mark.parametrize("config", [None, b"", b"[]", b'{"batchspec": {"held_out": 3}}', b"\xff"])
def test_a_half_saved_or_damaged_head_makes_way_for_another(tmp_path, config):
    folder = OutputFolder(tmp_path)
    folder.create()
    first, second = tasks(folder, 0, 1)
    assert first.claim()
    first.save(CONFIG, TENSORS)
    first.release()
    saved = tmp_path / "drafter/1/config.json"
    saved.unlink() if config is None else saved.write_bytes(config)
    assert second.find() is None and second.claim()
    assert second.save(CONFIG, TENSORS).endswith("drafter/2")
    (tmp_path / "drafter/2/model.safetensors").unlink()
    with pytest.raises(BatchspecError, match="is missing"):
        first.load(first.find())
