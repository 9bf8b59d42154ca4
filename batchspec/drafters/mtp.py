"""Drafts from the checkpoint's own MTP head, beside suffix lookup."""

import torch

from batchspec.core.errors import BatchspecError
from batchspec.drafters import suffix
from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.eagle import EagleDrafter
from batchspec.drafters.heads.mtp import PREFIX, MtpHead
from batchspec.drafters.protocol import Builder, Drafter, DrafterConfig
from batchspec.drafters.tree.shape import TreeShape
from batchspec.models.decoder import Decoder
from batchspec.models.files import read_tensors, tensor_names
from batchspec.models.protocol import Model
from batchspec.models.registry import family_of
from batchspec.models.spec import ModelSpec


def has_head(spec: ModelSpec) -> bool:
    """Fine-tuned copies often keep the config's entry but not the tensors, so those decide."""
    if spec.hf_reason or not spec.checkpoint or not family_of(spec.config).mtp_layer:
        return False
    return any(name.startswith(PREFIX) for name in tensor_names(spec.checkpoint))


def prepare(setup: DrafterConfig) -> Builder:
    spec = setup.target
    if not (spec.checkpoint and has_head(spec)):
        raise BatchspecError(
            f"drafter=mtp needs a checkpoint's own MTP head, and {spec.name} has none"
        )
    checkpoint, shape, lookup = spec.checkpoint, TreeShape.of(setup.options), suffix.prepare(setup)

    def build(target: Model) -> Drafter:
        assert isinstance(target, Decoder)
        try:
            head = MtpHead(target, read_tensors(checkpoint.weight_files(), PREFIX))
        except torch.OutOfMemoryError as error:
            raise BatchspecError(
                f"the MTP head does not fit on {target.device}; try drafter=suffix. {error}"
            ) from None
        return CombinedDrafter(EagleDrafter(shape, head, target.kernels), lookup(target))

    return build
