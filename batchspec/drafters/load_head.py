"""Checks and builds the drafters that run a head: `eagle`, `glide` and `dflash`."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

from batchspec.drafters.dflash import DFlashDrafter
from batchspec.drafters.eagle import EagleDrafter
from batchspec.drafters.glide import GlideDrafter
from batchspec.drafters.protocol import Drafter
from batchspec.drafters.shape import TreeShape
from batchspec.errors import BatchspecError
from batchspec.models.blanks import Blanks
from batchspec.models.decoder import Decoder
from batchspec.models.heads.dflash import DFlashHead, read_dflash
from batchspec.models.heads.eagle import EagleHead, read_eagle
from batchspec.models.heads.files import HeadFiles
from batchspec.models.heads.glide import GlideHead, read_glide
from batchspec.models.heads.provenance import check_named_target, check_target_weights
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec, require_fused
from batchspec.options import MAX_DRAFTS, DrafterOptions

Weights = TypeVar("Weights")

_DESCRIPTIONS = {
    "model": "an ordinary model, with no cross-attention and no input for the target's states",
    "eagle": "an EAGLE head",
    "glide": "a GLIDE head",
    "dflash": "a DFlash or DSpark head",
}


def prepare_head(options: DrafterOptions, target: ModelSpec) -> Callable[[Model], Drafter]:
    require_fused(target, f"drafter={options.kind}")
    build = _prepare(options, target)

    def on_fused(model: Model) -> Drafter:
        assert isinstance(model, Decoder)
        return build(model)

    return on_fused


def _prepare(options: DrafterOptions, target: ModelSpec) -> Callable[[Decoder], Drafter]:
    if not isinstance(options.name, str | os.PathLike):
        raise BatchspecError(
            f"a draft head is a Hub name or a folder, not {type(options.name).__name__}"
        )
    files = HeadFiles.read(os.fspath(options.name))
    if files.drafter != options.kind:
        raise BatchspecError(
            f"drafter={options.kind} cannot run {files.name}, which is "
            f"{_DESCRIPTIONS[files.drafter]}; use drafter={files.drafter}"
        )
    check_named_target(files.config, target)

    def checked(
        read: Callable[[HeadFiles, ModelSpec, Blanks], Weights],
    ) -> tuple[Weights, Callable[[Decoder], Weights]]:
        """The weights without their values, which takes no memory, and what loads them."""

        def load(on: Decoder) -> Weights:
            check_target_weights(files, on)
            try:
                return read(files, target, Blanks(files.name, on.dtype, on.device))
            except torch.OutOfMemoryError as error:
                raise BatchspecError(f"{files.name} does not fit on {on.device}: {error}") from None

        return read(files, target, Blanks(files.name, torch.float32, torch.device("meta"))), load

    if options.kind == "eagle":
        shape, (_, eagle) = TreeShape.of(options), checked(read_eagle)
        return lambda on: EagleDrafter(shape, EagleHead(eagle(on), on), on.kernels)
    if options.kind == "glide":
        shape, (_, glide) = TreeShape.of(options), checked(read_glide)
        return lambda on: GlideDrafter(shape, GlideHead(glide(on), on), on.kernels)
    outline, dflash = checked(read_dflash)
    most = outline.block.most_drafts
    width = min(most, MAX_DRAFTS) if options.tokens == "auto" else options.tokens
    if width > most:
        raise BatchspecError(
            f"drafter.tokens={width}, but {files.name} was trained for {most} drafts a block"
        )
    return lambda on: DFlashDrafter(width, DFlashHead(dflash(on), on), on.kernels)
