"""The dataset card's text. What a user wrote is shown as code, and the YAML has only Hub ids."""

import sys
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import pyarrow as pa
import yaml

from batchspec.output.card.columns import columns_table
from batchspec.output.card.markdown import fenced
from batchspec.output.card.source import source_paragraphs
from batchspec.output.card.summary import is_hub_model, shown_settings
from batchspec.output.counts import REASON_COUNTS
from batchspec.output.manifest import Manifest

_POWERS = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
# These are the Hub's size categories.
_SIZES = ("n<1K", *(f"{low}<n<{high}" for low, high in pairwise(_POWERS)), "n>1T")
_LONG_TEXT = 60

_INTRODUCTION = """\
# Generated dataset

Model output, made with batchspec by a job that began on {date}. Rows are {order}."""
_INCOMPLETE = """\
**The job is incomplete.** The counts and columns appear here once every shard has finished. Until
then, `python -m batchspec job=status output.dir=THIS_FOLDER` prints the counts."""
# An export has this card while its files are being replaced. The data that it names does not exist,
# so `datasets` refuses the folder.
INTERRUPTED_EXPORT = """\
---
configs:
- config_name: default
  data_files: the-export-was-interrupted
---

**This export was interrupted, and files may be missing.** Run `job=export` again.
"""


@dataclass(frozen=True)
class Contents:
    """What the rows of a complete job, or of an export, amount to."""

    counts: Counter[str]
    schema: pa.Schema
    inputs: Collection[str]  # the columns that were copied from the input


def card_text(manifest: Manifest, contents: Contents | None) -> str:
    """Render a job's card. `contents` is None while the job is incomplete."""
    order = "in the order in which they finished; sort by `row_index` and `sample_index`"
    counts = _INCOMPLETE if contents is None else _table("The job is complete", contents.counts)
    return _card(manifest, contents, "parquet", order, [counts])


def export_card_text(
    manifest: Manifest, contents: Contents, suffix: str, where: str | None, shortfall: str | None
) -> str:
    """Render an export's card. An unfinished job has a `shortfall`, such as "3 of 12 rows"."""
    counts = [_table("In this export", contents.counts)]
    if where is not None:
        counts += ["Only the job's rows that meet this condition are here:", fenced(where, "sql")]
    if shortfall is not None:
        counts.insert(0, f"**This export is partial.** The job had finished {shortfall}.")
    return _card(manifest, contents, suffix, "in the input's order", counts)


def _card(
    manifest: Manifest, contents: Contents | None, suffix: str, order: str, counts: list[str]
) -> str:
    sections = [
        f"---\n{_yaml(_metadata(manifest, contents, suffix))}\n---",
        _INTRODUCTION.format(date=manifest.created.date(), order=order),
        "## Source",
        *source_paragraphs(manifest),
        "## Counts",
        *counts,
    ]
    if contents is not None and contents.schema.names:
        sections += ["## Columns", columns_table(contents.schema, contents.inputs, manifest)]
    return "\n\n".join([*sections, *_settings(manifest)]) + "\n\n"


def _metadata(manifest: Manifest, contents: Contents | None, suffix: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"tags": ["synthetic", "batchspec"]}
    if is_hub_model(manifest):
        metadata["base_model"] = manifest.model
    if manifest.origin and manifest.origin.on_hub:
        metadata["source_datasets"] = [manifest.origin.source]
    if contents is not None:
        size = sum(contents.counts["rows"] >= 1000 * 10**power for power in range(len(_POWERS)))
        metadata["size_categories"] = [_SIZES[size]]
    config = {
        "config_name": "default",
        "data_files": [{"split": "train", "path": f"data/*.{suffix}"}],
        # `datasets` keys its cache by this entry and the folder's name, not by the files. So no
        # two cards may have the same one.
        "description": f"snapshot {uuid.uuid4().hex}",
    }
    return metadata | {"configs": [config]}


def _table(title: str, counts: Counter[str]) -> str:
    not_stopped = sum(counts[name] for name in REASON_COUNTS.values())
    lines = {
        "Rows": counts["rows"],
        "Finished with `stop`": counts["rows"] - not_stopped,
        "Cut at `length`": counts["capped"],
        "Failed with an `error`": counts["errors"],
        "Completion tokens": counts["completion_tokens"],
    }
    if counts["rejected"]:
        lines["Rows that the recipe `rejected`"] = counts["rejected"]
    if counts["kept"]:
        lines["Rows kept from an earlier job, whose settings may differ"] = counts["kept"]
    rows = (f"| {name} | {count:,} |" for name, count in lines.items())
    return "\n".join([f"| {title} | |", "|---|--:|", *rows])


def _settings(manifest: Manifest) -> Iterator[str]:
    settings = shown_settings(manifest).items()
    for group, items in groupby(settings, lambda item: item[0].partition(".")[0]):
        values = {key.removeprefix(f"{group}."): value for key, value in items}
        texts = {
            key: value
            for key, value in values.items()
            if isinstance(value, str) and ("\n" in value or len(value) > _LONG_TEXT)
        }
        yield f"## {group.capitalize()}"
        if short := {key: value for key, value in values.items() if key not in texts}:
            yield fenced(_yaml(short), "yaml")
        for key, text in texts.items():
            yield f"`{group}.{key}`:"
            yield fenced(text, "text")


def _yaml(content: dict[str, Any]) -> str:
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    return text.removesuffix("\n")
