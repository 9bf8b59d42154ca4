"""A job that learns its drafter starts on suffix lookup. `batchspec.learning` does the rest."""

from batchspec.drafters import suffix
from batchspec.drafters.protocol import Builder, DrafterConfig
from batchspec.models.spec import require_fused


def prepare(setup: DrafterConfig) -> Builder:
    require_fused(setup.target, "drafter=learn")
    return suffix.prepare(setup)
