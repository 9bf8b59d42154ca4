"""The dataset card's text. Whatever a user wrote goes into a code block, and none into the YAML."""

import re
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import yaml

from batchspec.output.card.summary import is_hub_model, shown_settings
from batchspec.output.manifest import Manifest

_POWERS = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
# These are the Hub's size categories.
_SIZES = ("n<1K", *(f"{low}<n<{high}" for low, high in pairwise(_POWERS)), "n>1T")
_LONG_TEXT = 60

_INTRODUCTION = """\
# Generated dataset

Model output, generated with batchspec by a job that began on {date}. Each row holds an input row's
columns, its `row_index` and `sample_index`, and a `completion`. A row whose `finish_reason` is
`error` has a cause in `error` and no completion. Rows are in the order in which they finished."""
_INCOMPLETE = """\
**The job is incomplete.** The counts appear here once every shard has finished. Until then,
`python -m batchspec job=status output.dir=THIS_FOLDER` prints them."""


def card_text(manifest: Manifest, counts: Counter[str] | None) -> str:
    """Render the card. `counts` are the whole job's, or None while it is incomplete."""
    sections = [
        f"---\n{_yaml(_metadata(manifest, counts))}\n---",
        _INTRODUCTION.format(date=manifest.created.date()),
        "## Counts",
        _INCOMPLETE if counts is None else _table(counts),
        *_settings(manifest),
    ]
    return "\n\n".join(sections) + "\n\n"


def _metadata(manifest: Manifest, counts: Counter[str] | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {"tags": ["synthetic", "batchspec"]}
    if is_hub_model(manifest):
        metadata["base_model"] = manifest.model
    if counts is not None:
        size = sum(counts["rows"] >= 1000 * 10**power for power in range(len(_POWERS)))
        metadata["size_categories"] = [_SIZES[size]]
    config = {
        "config_name": "default",
        "data_files": [{"split": "train", "path": "data/*.parquet"}],
        # `datasets` keys its cache by this entry and the folder's name, not by the files. So no
        # two cards may have the same one.
        "description": f"snapshot {uuid.uuid4().hex}",
    }
    return metadata | {"configs": [config]}


def _table(counts: Counter[str]) -> str:
    lines = {
        "Rows": counts["rows"],
        "Finished with `stop`": counts["rows"] - counts["capped"] - counts["errors"],
        "Cut at `length`": counts["capped"],
        "Failed with an `error`": counts["errors"],
        "Completion tokens": counts["completion_tokens"],
    }
    if counts["kept"]:
        lines["Rows kept from an earlier job, whose settings may differ"] = counts["kept"]
    rows = (f"| {name} | {count:,} |" for name, count in lines.items())
    return "\n".join(["| The job is complete | |", "|---|--:|", *rows])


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
            yield _fenced(_yaml(short), "yaml")
        for key, text in texts.items():
            yield f"`{group}.{key}`:"
            yield _fenced(text, "text")


def _yaml(content: dict[str, Any]) -> str:
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    return text.removesuffix("\n")


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
