"""What a head says of the target that it was trained for, where shapes alone cannot tell."""

import logging
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.models.decoder import Decoder
from batchspec.models.spec import ModelSpec

log = logging.getLogger(__name__)

KEY = "batchspec"  # the block in the config of a head that `job=train_drafter` wrote
FORMAT_VERSION = 1
_SIGNS = 1024
# Unrelated embeddings agree in half of their signs, give or take 0.016. A fine-tuned or quantized
# copy, for which the head still works, agrees in nearly all.
_RELATED = 0.7


def describe(target: Decoder) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "target": target.spec.name,
        "target_layers": target.spec.layers,
        "target_signs": f"{_signs(target.embedding):x}",
    }


def check_named_target(config: Config, target: ModelSpec) -> None:
    ours = config.block(KEY)
    if ours.values:
        if (version := ours.get("format_version", int)) != FORMAT_VERSION:
            raise BatchspecError(
                f"{config.name} has format version {version}, and this release reads "
                f"{FORMAT_VERSION}; upgrade batchspec"
            )
        if ours.size("target_layers") != target.layers:
            raise _another_target(config, target)
    named = config.block("speculators_config").block("verifier").get("name_or_path", str, "")
    if named and PurePath(named).name.lower() != PurePath(target.name).name.lower():
        # A local copy may have any name, so this cannot be refused.
        log.warning("%s was trained for %s, and the target is %s", config.name, named, target.name)


def check_target_weights(files: HeadFiles, target: Decoder) -> None:
    config, embedding = files.config, target.embedding

    def unrelated(signs: int) -> bool:
        return (signs ^ _signs(embedding)).bit_count() > (1 - _RELATED) * _SIGNS

    if ours := config.block(KEY).values:
        try:
            signs = int(ours["target_signs"], 16)
        except (KeyError, TypeError, ValueError):
            raise BatchspecError(f"{config.name}: {KEY}.target_signs is damaged") from None
        if unrelated(signs):
            raise _another_target(config, target.spec)
    # This is nearly always a copy of the target's, but a head may have trained its own.
    copy = files.tensors.get("embed_tokens.weight")
    if copy is not None and copy.shape == embedding.shape and unrelated(_signs(copy)):
        log.warning(
            "the embedding in %s is not that of %s, so it is probably a head for another target",
            config.name,
            target.spec.name,
        )


def _another_target(config: Config, target: ModelSpec) -> BatchspecError:
    return BatchspecError(
        f"{config.name} is a head for another target: it was trained for "
        f"{config.block(KEY).get('target', str)}, and {target.name} has other weights"
    )


def _signs(embedding: Tensor) -> int:
    """Returns the signs of differences between tokens, since embeddings share a large mean."""
    vocab, hidden = embedding.shape
    place = torch.arange(_SIGNS, device=embedding.device)
    tokens, lanes = place * 7919 % (vocab // 2), place * 104729 % (hidden + 1) % hidden
    signs = (embedding[tokens, lanes] > embedding[tokens + vocab // 4, lanes]).tolist()
    return sum(sign << bit for bit, sign in enumerate(signs))
