"""What an output folder needs from its storage in order to write. Paths do the reading."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    """The storage of one folder. A `name` is a path relative to that folder."""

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

    def replace(self, staged: Path, name: str) -> None:
        """Move a staged file of any size over `name`. A reader sees the old file or the new."""
        ...

    def write(self, content: bytes, name: str, check: Callable[[], object] = ...) -> None:
        """Like `replace`, for a small file. `check` runs last, and raises to prevent the write."""
        ...
