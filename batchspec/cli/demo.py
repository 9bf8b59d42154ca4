"""`job=demo`: a small job over prompts that ship with the package, and a look at its output."""

import tempfile
import textwrap
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from batchspec.cli.generate import generate
from batchspec.config.job import job_config
from batchspec.core.errors import BatchspecError
from batchspec.output.folder import OutputFolder

_SHOWN = 8


def demo(settings: dict[str, Any]) -> None:
    if settings["launcher"]["kind"] != "none":
        raise BatchspecError("job=demo runs in this process, and takes no launcher")
    source, output = settings["input"], settings["output"]
    output["dir"] = output["dir"] or tempfile.mkdtemp(prefix="batchspec-demo-")
    if not source["path"] and not source["dataset"]:
        source["path"] = str(Path(__file__).with_name("demo_prompts.jsonl"))
    config = job_config(settings)
    generate(config)

    folder = OutputFolder(config.output.path)
    batches = (
        batch for part in folder.parts() for batch in pq.ParquetFile(part).iter_batches(_SHOWN)
    )
    rows = (row for batch in batches for row in batch.to_pylist())
    for row in sorted(
        islice(rows, _SHOWN), key=lambda row: (row["row_index"], row["sample_index"])
    ):
        print(f"\n[{row['row_index']}] {row.get(config.prompt.column) or ''}")
        print(textwrap.indent(row["error"] or row["completion"], "    "))
        print(
            f"    ({row['completion_tokens']} tokens in {row['num_steps']} steps, "
            f"{row['num_accepted_draft_tokens']} of {row['num_draft_tokens']} drafts accepted)"
        )
    print(f"\nThe Parquet output is in {folder.data}")
