"""What an output folder needs from its storage in order to write. Paths do the reading."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    """The storage of one folder. A `name` is a path relative to that folder."""

    part_bytes: int  # A part is committed once it holds this much Arrow data.
    readers: int  # how many parts are worth reading at once

    @property
    def staging(self) -> Path:
        """A local folder for files that are still being written."""
        ...

    def check(self) -> None:
        """Refuse storage on which `publish` could not work. It leaves nothing behind."""
        ...

    def create(self) -> None: ...

    def list(self, name: str) -> list[str]:
        """The names directly inside a subfolder. One that does not exist has none."""
        ...

    def publish(self, staged: Path, name: str) -> bool:
        """Durably give a staged file its name, or return False if that name is taken.

        The staged file is removed either way.
        """
        ...

    def write(self, content: bytes, name: str, check: Callable[[], object] = ...) -> None:
        """Write or replace a small file. A reader sees either the old file or the new one.

        `check` runs at the last moment, and raises to prevent the write.
        """
        ...
