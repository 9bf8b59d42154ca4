"""The learned head in a job's folder, and the claims by which only one task trains it.

Each attempt has a numbered folder. A task owns it by being the first to publish its claim, renews
that claim while it trains, and publishes the weights and then the config, which marks the head as
finished. So no two tasks write the same file, and a kill at any moment leaves a whole head or none.
"""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads import provenance
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.output.durable import staging_path
from batchspec.output.folder import OutputFolder

log = logging.getLogger(__name__)

_FOLDER, _CLAIM, _CONFIG, _WEIGHTS = "drafter", "claim.json", "config.json", "model.safetensors"
_FAILED, _STAGED = "failed", "head"
# A claim that has not been renewed for this long is a dead task's. It allows for clocks that
# differ between nodes; at worst, two tasks train.
LEASE_SECONDS = 300.0


@dataclass(frozen=True)
class SavedHead:
    attempt: str
    config: dict[str, Any]
    histogram: list[int]  # of accepted drafts on held-out text


class HeadStore:
    """Failures of the storage are raised as OSError."""

    def __init__(self, folder: OutputFolder, shard: int, confirm: Callable[[], None]) -> None:
        """`confirm` raises if the folder no longer holds this task's job."""
        self._folder, self._shard, self._confirm = folder, shard, confirm
        self._own: str | None = None  # the attempt that this task has claimed
        self._unusable: set[str] = set()

    def where(self, attempt: str) -> str:
        return str(self._folder.path / _FOLDER / attempt)

    def find(self) -> SavedHead | None:
        """Returns the first finished head, of those that have not proved unusable."""
        for attempt in self._attempts():
            if attempt in self._unusable:
                continue
            try:
                config = json.loads(self._read(attempt, _CONFIG))
                counts = config[provenance.KEY]["held_out"]["acceptance_histogram"]
                first, second, *rest = map(int, counts)
                return SavedHead(attempt, config, [first, second, *rest])
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, KeyError, TypeError) as error:
                self.reject(attempt, f"its {_CONFIG} is damaged ({error!r})")
        return None

    def load(self, head: SavedHead) -> HeadFiles:
        try:
            weights = self._read(head.attempt, _WEIGHTS)
        except FileNotFoundError:
            raise BatchspecError(f"its {_WEIGHTS} is missing") from None
        if digest(weights) != head.config[provenance.KEY].get("weights_digest"):
            raise BatchspecError(f"its {_WEIGHTS} is damaged")
        config = Config(self.where(head.attempt), head.config)
        return HeadFiles(config, safetensors.torch.load(weights))

    def reject(self, attempt: str, cause: object) -> None:
        self._unusable.add(attempt)
        log.warning("drafter=learn: the head in %s is not used: %s", self.where(attempt), cause)

    def claim(self) -> bool:
        """Returns whether this task is the one to train. Call it after `find` has found no head."""
        attempts = self._attempts()
        if any(attempt not in self._unusable and self._is_taken(attempt) for attempt in attempts):
            return False
        attempt = str(1 + max(map(int, attempts), default=0))
        if not self._publish(self._claim(time.time()), attempt, _CLAIM):
            return False
        self._own = attempt
        for stale in self._folder.staging.glob(f"{_STAGED}-{_WEIGHTS}.*.tmp"):
            stale.unlink(missing_ok=True)  # A task was killed while it saved.
        return True

    def renew(self) -> None:
        self._write_claim(time.time())

    def release(self) -> None:
        """Lets another task train at once."""
        self._write_claim(0.0)
        self._own = None

    def record_failure(self) -> None:
        """Marks this task's attempt, if it has one, so that no task repeats it."""
        if self._own is not None:
            self._publish(b"", self._own, _FAILED)

    def failed_attempt(self) -> str | None:
        root = self._folder.path / _FOLDER
        return next((each for each in self._attempts() if (root / each / _FAILED).exists()), None)

    def save(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> str:
        """Returns where the head is."""
        assert self._own is not None
        weights = safetensors.torch.save(tensors, {"format": "pt"})
        report = config[provenance.KEY] | {"weights_digest": digest(weights)}
        settings = json.dumps(config | {provenance.KEY: report}, indent=2).encode()
        for content, name in ((weights, _WEIGHTS), (settings, _CONFIG)):
            if not self._publish(content, self._own, name):
                raise FileExistsError(f"{self.where(self._own)} already holds a {name}")
        return self.where(self._own)

    def _attempts(self) -> list[str]:
        names = self._folder.store.list(_FOLDER)
        return sorted((name for name in names if name.isascii() and name.isdigit()), key=int)

    def _is_taken(self, attempt: str) -> bool:
        """A claim of this very shard is from an earlier run, which this one replaces."""
        if (self._folder.path / _FOLDER / attempt / _CONFIG).exists():
            return True  # Its trainer has finished since `find`.
        try:
            claim = json.loads(self._read(attempt, _CLAIM))
            fresh = abs(time.time() - claim["renewed"]) < LEASE_SECONDS
            return bool(fresh and claim["shard"] != self._shard)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return False

    def _claim(self, renewed: float) -> bytes:
        return json.dumps({"shard": self._shard, "renewed": renewed}).encode()

    def _write_claim(self, renewed: float) -> None:
        if self._own is not None:
            name = f"{_FOLDER}/{self._own}/{_CLAIM}"
            self._folder.store.write(self._claim(renewed), name, self._confirm)

    def _read(self, attempt: str, name: str) -> bytes:
        return (self._folder.path / _FOLDER / attempt / name).read_bytes()

    def _publish(self, content: bytes, attempt: str, name: str) -> bool:
        staged = staging_path(self._folder.staging, f"{_STAGED}-{name}")
        try:
            staged.write_bytes(content)
            self._confirm()
            if isinstance(root := self._folder.path, Path):
                (root / _FOLDER / attempt).mkdir(parents=True, exist_ok=True)
            return self._folder.store.publish(staged, f"{_FOLDER}/{attempt}/{name}")
        finally:
            staged.unlink(missing_ok=True)
