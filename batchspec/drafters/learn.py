"""A job that learns its drafter starts on suffix lookup. `batchspec.learning` does the rest."""

import logging

from batchspec.drafters import mtp, suffix
from batchspec.drafters.protocol import Builder, DrafterConfig
from batchspec.models.spec import require_fused

log = logging.getLogger(__name__)


def prepare(setup: DrafterConfig) -> Builder:
    require_fused(setup.target, "drafter=learn")
    if mtp.has_head(setup.target):
        log.warning("%s has an MTP head, which drafter=learn leaves unused", setup.target.name)
    return suffix.prepare(setup)
