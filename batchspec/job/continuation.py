"""Plans the input of a job that keeps an earlier job's rows, which must keep their indices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.inputs.growth import AnotherInput, require_columns
from batchspec.inputs.options import FILE_OPTIONS
from batchspec.inputs.plan import PLAN_VERSION, InputPlan
from batchspec.inputs.source import Source
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.reuse import earlier_manifest

# These settings decide which rows an input gives.
_READING_KEYS = {f"input.{name}" for name in ("dataset", "subset", "split", *FILE_OPTIONS)}


def continuing_plan(
    folder: OutputFolder, source: Source, settings: Mapping[str, Any], upstream: Sequence[Manifest]
) -> InputPlan:
    """`folder` is the earlier job's, and `upstream` are the jobs that wrote the new job's input."""
    manifest = earlier_manifest(folder)
    earlier = manifest.input
    if manifest.differences({key: settings[key] for key in _READING_KEYS}):
        # An older release's reading of the files holds only under the settings that it had.
        earlier = replace(earlier, version=PLAN_VERSION)
    try:
        return _extend(source, earlier, upstream)
    except AnotherInput as difference:
        raise BatchspecError(
            f"the job in {folder.path} read another input: {difference}. Rows can be kept only if "
            "the input is the same, or has gained files"
        ) from None


def _extend(source: Source, earlier: InputPlan, upstream: Sequence[Manifest]) -> InputPlan:
    try:
        return source.extend(earlier)
    except AnotherInput:
        # A job upstream that kept rows has copied them into new parts, in which they have the same
        # numbers. The files cannot show that, so `EarlierJob` compares each row that it keeps.
        is_continued = any("output.keep_from" in job.pinned for job in upstream)
        if not (earlier.of_parts and is_continued and (plan := source.plan()).of_parts):
            raise
    require_columns(earlier, plan)
    return plan
