"""A folder on a mounted filesystem, where a hard link publishes a file exactly once."""

import os
from collections.abc import Callable
from pathlib import Path

from batchspec.core.errors import BatchspecError
from batchspec.output.durable import (
    check_links,
    publish,
    staged_bytes,
    sync_folder,
)


class LocalStore:
    part_bytes, readers = 2**30, 1

    def __init__(self, root: Path) -> None:
        self._root, self.staging = root, root / "staging"

    def check(self) -> None:
        inside, data = self.staging.absolute(), self._root / "data"
        nearest = next(folder for folder in (inside, *inside.parents) if folder.exists())
        if data.exists() and data.stat().st_dev != nearest.stat().st_dev:
            raise BatchspecError(f"{data} must be on the same filesystem as {self.staging}")
        try:
            check_links(nearest)
        except FileNotFoundError as error:
            raise BatchspecError(f"cannot create output.dir in {nearest}") from error

    def create(self) -> None:
        try:
            for name in ("data", "staging", "logs"):
                (self._root / name).mkdir(parents=True, exist_ok=True)
        except FileNotFoundError as error:
            raise BatchspecError(f"cannot create output.dir: {error}") from error
        sync_folder(self._root.parent)

    def list(self, name: str) -> list[str]:
        return os.listdir(folder) if (folder := self._root / name).is_dir() else []

    def publish(self, staged: Path, name: str) -> bool:
        return publish(staged, self._root / name)

    def write(self, content: bytes, name: str, check: Callable[[], object] = lambda: None) -> None:
        target = self._root / name
        if target.is_dir():
            raise BatchspecError(f"cannot write {name}: {target} is a folder")
        with staged_bytes(content, self.staging, target.name) as staged:
            check()
            staged.replace(target)
        sync_folder(target.parent)
