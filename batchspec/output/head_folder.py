"""The folder that a trained head goes to. Its config is written last, and marks it finished."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.output.durable import replace_durably

_CONFIG, _WEIGHTS, _STAGED = "config.json", "model.safetensors", ".batchspec-head"


class HeadFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def config(self) -> dict[str, Any] | None:
        """The saved head's config, or None if a head may be written here. Nothing is replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise BatchspecError(f"output.dir={self.path} is a file")
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        if {_CONFIG, _WEIGHTS} <= names:
            return Checkpoint.find(str(self.path)).read_json(_CONFIG)
        staged = {name for name in names if name.startswith(_STAGED)}
        # Weights beside a staging folder are ours, from a run that was killed between its renames.
        if foreign := names - staged - ({_WEIGHTS} if staged else set()):
            raise BatchspecError(
                f"output.dir={self.path} holds {min(foreign)}; give a new folder for the head"
            )
        return None

    def create(self) -> None:
        """Create the folder, and fail now if saving would later fail for lack of permission."""
        self.path.mkdir(parents=True, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=self.path, prefix=_STAGED))

    def save(self, config: dict[str, Any], write_weights: Callable[[Path], None]) -> None:
        """Save the head, unless another run has saved one here meanwhile."""
        with tempfile.TemporaryDirectory(dir=self.path, prefix=_STAGED) as staging:
            weights, settings = Path(staging, _WEIGHTS), Path(staging, _CONFIG)
            try:
                write_weights(weights)
            except SafetensorError as error:  # The disk may be full, for example.
                raise Incomplete(f"cannot write the head in {self.path}: {error}") from error
            settings.write_text(json.dumps(config, indent=2), "utf-8")
            weights.chmod(settings.stat().st_mode)  # safetensors ignores the umask
            if self.config() is None:
                replace_durably(weights, self.path / _WEIGHTS)
                replace_durably(settings, self.path / _CONFIG)
