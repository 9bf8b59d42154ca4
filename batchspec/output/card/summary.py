"""Summarises a job's manifest for people, as the dataset card and the report show it."""

from pathlib import PurePath
from typing import Any

from batchspec.output.manifest import Manifest

# Only these model keys are shown, since the others are digests.
_MODEL_KEYS = ("model.revision", "model.dtype", "model.quantization", "model.kv_cache_dtype")


def is_hub_model(manifest: Manifest) -> bool:
    return manifest.pinned["model.revision"] is not None


def model_name(manifest: Manifest) -> str:
    return manifest.model if is_hub_model(manifest) else _folder_name(manifest.model)


def shown_settings(manifest: Manifest) -> dict[str, Any]:
    """The settings that are set, by dotted key, with each group's keys together."""
    settings = {"model.name": model_name(manifest)} | {
        key: value
        for key, value in manifest.pinned.items()
        if value not in (None, [], {}) and (key in _MODEL_KEYS or not key.startswith("model."))
    }
    settings.pop("recipe.columns", None)  # The rows show them.
    if arguments := manifest.pinned["recipe.args"]:  # Any text there may be a path or a secret.
        settings["recipe.args"] = {
            name: value if isinstance(value, int | float | None) else "(not shown)"
            for name, value in arguments.items()
        }
    if manifest.input.commit:
        settings["input.revision"] = manifest.input.commit
    elif "input.dataset" in settings:
        settings["input.dataset"] = _folder_name(settings["input.dataset"])
    groups = ["model", "input", "prompt", "sampling", *(key.partition(".")[0] for key in settings)]
    return dict(sorted(settings.items(), key=lambda item: groups.index(item[0].partition(".")[0])))


def _folder_name(path: str) -> str:
    """The last part of a local path: the rest means nothing elsewhere, and may be private."""
    return PurePath(path).name or path
