"""A job's settings joined to its output folder: a new job is planned, a resumed one checked."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from batchspec.checkpoint import Checkpoint
from batchspec.commands.pinning import pinned_model, pinned_settings, pinned_weights
from batchspec.config.job import JobConfig
from batchspec.data.folder import OutputFolder
from batchspec.data.manifest import Manifest
from batchspec.data.shards import Shard
from batchspec.data.source import open_source
from batchspec.data.template import RowPrompts
from batchspec.errors import BatchspecError

_MOST_NAMED = 8


class Job:
    """Cheap checks come first, and nothing is written until `pin`."""

    def __init__(
        self, config: JobConfig, folder: OutputFolder, manifest: Manifest | None, shard: Shard
    ) -> None:
        self.folder, self._config, self._manifest, self._shard = folder, config, manifest, shard
        self._pinned = pinned_settings(config, shard.count)
        if manifest:
            self._refuse_changes(manifest, self._pinned, [])
        self.source = open_source(config.input, folder.path, config.prompt.columns)
        self._plan = manifest.input if manifest else self.source.plan()
        self.prompts = RowPrompts(config.prompt, self._plan.schema)

        name, revision = config.model.name, config.model.revision
        if manifest and manifest.model == name and revision is None:
            revision = manifest.model_commit  # the Hub's main branch may have moved
        self.checkpoint = Checkpoint.find(name, revision)
        self._pinned |= pinned_model(config, self.checkpoint)
        self.dtype = config.model.dtype
        if manifest:
            self.dtype = manifest.pinned["model.dtype"] if self.dtype == "auto" else self.dtype
            changes = self.source.differences(self._plan, manifest.rows_of(shard))
            if self.checkpoint.has_weights:  # a finished shard does not need them
                self._pinned |= pinned_weights(self.checkpoint)
            self._refuse_changes(manifest, self._pinned | {"model.dtype": self.dtype}, changes)

    def pin(self, dtype: str) -> Manifest:
        """Call it once the job is known to be able to run, so that a mistake pins nothing."""
        if "model.weights" not in self._pinned:
            self._pinned |= pinned_weights(self.checkpoint)
        pinned = self._pinned | {"model.dtype": dtype}
        name, commit = self._config.model.name, self.checkpoint.commit
        ours = Manifest(datetime.now(UTC), name, commit, pinned, self._plan)
        self.folder.create()
        manifest = self._manifest or self.folder.publish_manifest(ours)
        same_input = manifest.input.to_json() == self._plan.to_json() or self._manifest is not None
        self._refuse_changes(
            manifest, pinned, [] if same_input else ["another task planned another input"]
        )
        return manifest

    def _refuse_changes(
        self, manifest: Manifest, pinned: Mapping[str, Any], found: list[str]
    ) -> None:
        changes = manifest.differences(pinned)
        if (
            any(change.startswith("model.") for change in changes)
            and manifest.model != self._config.model.name
        ):
            changes.insert(
                0, f"model.name was {manifest.model!r} and is now {self._config.model.name!r}"
            )
        if changes := changes + found:
            more = [f"and {len(changes) - _MOST_NAMED} more"] * (len(changes) > _MOST_NAMED)
            raise BatchspecError(
                f"{self.folder.path} holds a different job: "
                f"{'; '.join(changes[:_MOST_NAMED] + more)}. "
                "Restore what changed to resume it, or use a new output.dir."
            )
