"""`job=demo`: a small job over prompts that ship with the package, and a look at its output."""

import tempfile
import textwrap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from batchspec.cli.generate import generate
from batchspec.config.job import job_config
from batchspec.core.errors import BatchspecError
from batchspec.output.folder import OutputFolder, open_part

_SHOWN = 8


def demo(settings: dict[str, Any]) -> None:
    if settings["launcher"]["kind"] != "none":
        raise BatchspecError("job=demo runs in this process, and takes no launcher")
    source, output = settings["input"], settings["output"]
    output["dir"] = output["dir"] or tempfile.mkdtemp(prefix="batchspec-demo-")
    if not source["path"] and not source["dataset"] and source["rows"] is None:
        source["path"] = str(Path(__file__).with_name("demo_prompts.jsonl"))
    config = job_config(settings)
    if config.recipe or config.score:
        raise BatchspecError("job=demo shows completions; use job=generate or job=score")
    generate(config)

    folder = OutputFolder(config.output.path)
    rows = _rows(folder)
    for row in sorted(
        islice(rows, _SHOWN), key=lambda row: (row["row_index"], row["sample_index"])
    ):
        print(f"\n[{row['row_index']}] {row.get(config.prompt.column or '') or ''}")
        print(textwrap.indent(row["error"] or row["completion"], "    "))
        print(
            f"    ({row['completion_tokens']} tokens in {row['num_steps']} steps, "
            f"{row['num_accepted_draft_tokens']} of {row['num_draft_tokens']} drafts accepted)"
        )
    print(f"\nThe Parquet output is in {folder.data}")


def _rows(folder: OutputFolder) -> Iterator[dict[str, Any]]:
    manifest = folder.manifest()
    assert manifest is not None
    for path in folder.parts():
        with open_part(path, manifest) as part:
            for batch in part.iter_batches(_SHOWN):
                yield from batch.to_pylist()
