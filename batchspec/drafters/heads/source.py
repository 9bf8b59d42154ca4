"""Finds a draft head's files, checks them against the target, and loads them."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.files import HeadFiles
from batchspec.drafters.heads.provenance import check_named_target, check_target_weights
from batchspec.drafters.protocol import DrafterConfig
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec, require_fused

Weights = TypeVar("Weights")

_DESCRIPTIONS = {
    "model": "an ordinary model, with no cross-attention and no input for the target's states",
    "eagle": "an EAGLE head",
    "glide": "a GLIDE head",
    "dflash": "a DFlash or DSpark head",
}


class HeadSource(Generic[Weights]):
    def __init__(
        self, setup: DrafterConfig, read: Callable[[HeadFiles, ModelSpec, Blanks], Weights]
    ) -> None:
        kind, name = setup.options.kind, setup.options.name
        require_fused(setup.target, f"drafter={kind}")
        if not isinstance(name, str | os.PathLike):
            raise BatchspecError(
                f"a draft head is a Hub name or a folder, not {type(name).__name__}"
            )
        files = self._files = HeadFiles.read(os.fspath(name))
        if kind in _DESCRIPTIONS and files.drafter != kind:
            raise BatchspecError(
                f"drafter={kind} cannot run {files.name}, which is "
                f"{_DESCRIPTIONS[files.drafter]}; use drafter={files.drafter}"
            )
        check_named_target(files.config, setup.target)
        self._read = read
        # The weights without their values, which takes no memory.
        nowhere = Blanks(files.name, torch.float32, torch.device("meta"))
        self.outline = read(files, setup.target, nowhere)

    def load(self, target: Model) -> tuple[Weights, Decoder]:
        """The weights on the target's device, and the target as the fused decoder that it is."""
        assert isinstance(target, Decoder)
        files, device = self._files, target.device
        check_target_weights(files, target)
        try:
            return self._read(files, target.spec, Blanks(files.name, target.dtype, device)), target
        except torch.OutOfMemoryError as error:
            raise BatchspecError(f"{files.name} does not fit on {device}: {error}") from None
