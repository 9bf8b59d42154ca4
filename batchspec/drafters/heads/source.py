"""Finds a draft head's files, checks them against the target, and loads them."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.files import HeadFiles
from batchspec.drafters.heads.provenance import check_named_target, check_target_weights
from batchspec.drafters.heads.vocabulary import weights_of
from batchspec.drafters.protocol import DrafterConfig
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.layers.weights import WeightLoader
from batchspec.models.decoder import Decoder, outline
from batchspec.models.protocol import Model
from batchspec.models.spec import require_fused

Head = TypeVar("Head")

_DESCRIPTIONS = {
    "model": "an ordinary model, with no cross-attention and no input for the target's states",
    "eagle": "an EAGLE head",
    "glide": "a GLIDE head",
    "assistant": "a Gemma 4 assistant",
    "dflash": "a DFlash or DSpark head",
}


class HeadSource(Generic[Head]):
    def __init__(
        self, setup: DrafterConfig, head: Callable[[HeadFiles, Decoder, LayerBuilder], Head]
    ) -> None:
        kind, name = setup.options.kind, setup.options.name
        require_fused(setup.target, f"drafter={kind}")
        if not isinstance(name, str | os.PathLike | HeadFiles):
            raise BatchspecError(
                f"a draft head is a Hub name or a folder, not {type(name).__name__}"
            )
        files = name if isinstance(name, HeadFiles) else HeadFiles.read(os.fspath(name))
        self._files = files
        if kind in _DESCRIPTIONS and files.drafter != kind:
            raise BatchspecError(
                f"drafter={kind} cannot run {files.name}, which is "
                f"{_DESCRIPTIONS[files.drafter]}; use drafter={files.drafter}"
            )
        check_named_target(files.config, setup.target)
        self._head = head
        # Building the head on the meta device checks every name and shape, and takes no memory.
        self.outline = self._build(outline(setup.target))

    def load(self, target: Model) -> Head:
        assert isinstance(target, Decoder)
        check_target_weights(self._files, target)
        try:
            return self._build(target)
        except torch.OutOfMemoryError as error:
            name = self._files.name
            raise BatchspecError(f"{name} does not fit on {target.device}: {error}") from None

    def _build(self, target: Decoder) -> Head:
        weights = WeightLoader(self._files.name, target.dtype, target.device)
        build = LayerBuilder(weights, target.kernels, target.spec.context)
        try:
            head = self._head(self._files, target, build)
        except UnsupportedSetting as setting:
            raise BatchspecError(f"{self._files.name}: {setting} is not supported") from None
        weights.load(weights_of(self._files))
        build.calibrate()
        return head
