"""`job=export`: a finished job's results, as the output file of an OpenAI batch."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from batchspec.cli.status import status
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.output_names import EXPORT
from batchspec.job.pinning import job_checkpoint, pinned_files
from batchspec.output.durable import replace_durably, staging_path
from batchspec.output.export.external_sort import in_order
from batchspec.output.export.openai import Json, OpenAIResults
from batchspec.output.folder import OutputFolder, open_part, part_batches
from batchspec.output.manifest import Manifest
from batchspec.output.stores.location import Location
from batchspec.text.detokenize import token_bytes

log = logging.getLogger(__name__)

_BATCH_ROWS = 32
# A file with such a name would not hold what the name promises.
_OTHER_FORMATS = {
    *(".parquet", ".pq", ".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".xls"),
    *(".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip"),
}
_FIRST_BYTES = b'{"id": "batch_req_'


def export(folder: OutputFolder, manifest: Manifest, path: str | None, model: str | None) -> None:
    """Write the export file. `model` says where the job's model is, if it has moved."""
    target = folder.path / EXPORT if path is None else Path(path)
    _check_target(target, folder)
    status(folder, manifest)  # This raises unless the job is complete.
    _warn_of_omissions(manifest)
    results = OpenAIResults(manifest, lambda: _token_bytes(manifest, model))
    rows, failed = 0, 0
    # The staged file must be on the target's filesystem, so that it can be renamed.
    scratch = folder.staging if path is None else Path(path).parent
    scratch.mkdir(exist_ok=True)
    staged = staging_path(scratch, f".{target.name}")
    try:
        with staged.open("w", encoding="utf-8") as file:
            for line in _lines(folder, manifest, results, scratch):
                file.write(json.dumps(line) + "\n")
                rows, failed = rows + 1, failed + (line["error"] is not None)
        if path is None:
            folder.store.replace(staged, EXPORT)
        else:
            replace_durably(staged, Path(path))
    finally:
        staged.unlink(missing_ok=True)
    print(f"{rows:,} lines, of which {failed:,} are errors, are in {target}")


def _lines(
    folder: OutputFolder, manifest: Manifest, results: OpenAIResults, scratch: Path
) -> Iterator[Json]:
    rows, n = manifest.job_rows(folder.stream_length()), manifest.samples

    def records() -> Iterator[tuple[int, bytes]]:
        for path in folder.parts():
            for sample in _samples(path, manifest, results):
                yield sample["row_index"] * n + sample["sample_index"], json.dumps(sample).encode()

    with closing(in_order(records(), rows * n, scratch)) as ordered:
        while samples := list(islice(ordered, n)):
            if not all(samples):
                raise Incomplete(f"a part left {folder.data} during the export")
            yield results.line([json.loads(sample) for sample in samples])


def _samples(path: Location, manifest: Manifest, results: OpenAIResults) -> Iterator[Json]:
    with open_part(path, manifest) as part:
        for batch in part_batches(part, _BATCH_ROWS):
            yield from results.samples(batch)


def _check_target(target: Location, folder: OutputFolder) -> None:
    if isinstance(target, Path) and not target.parent.is_dir():
        raise BatchspecError(f"export.path: there is no folder {target.parent}")
    if folder.is_in_data(target):
        raise BatchspecError(f"{folder.data} is for the job's parts; give another export.path")
    if (suffix := Path(target.name).suffix).lower() in _OTHER_FORMATS:
        raise BatchspecError(
            f"export.path ends in {suffix}, but the export is plain JSONL; name a .jsonl "
            f"file. The rows are already Parquet in {folder.data}"
        )
    if target.is_file():
        with target.open("rb") as file:
            if file.read(len(_FIRST_BYTES)) in (_FIRST_BYTES, b""):
                return
    if target.exists():
        raise BatchspecError(
            f"{target} exists, and is not an earlier export; set export.path to a new file"
        )


def _warn_of_omissions(manifest: Manifest) -> None:
    pinned = manifest.pinned
    if pinned["input.format"] == "openai":  # Every line that requested logprobs has them.
        return
    has_logprobs = pinned["output.logprobs"] or pinned["output.top_logprobs"]
    if has_logprobs and not (pinned["output.token_ids"] and pinned["output.logprobs"]):
        log.warning(
            "log-probabilities are left out: the format needs a job with both "
            "output.logprobs=true and output.token_ids=true"
        )


def _token_bytes(manifest: Manifest, model: str | None) -> dict[int, bytes]:
    name = model or manifest.model
    try:
        checkpoint = job_checkpoint(manifest) if name == manifest.model else Checkpoint.find(name)
    except BatchspecError as error:
        raise BatchspecError(
            f"log-probabilities need the job's tokenizer, but {error}. If it has moved, set "
            "model.name."
        ) from error
    if pinned_files(checkpoint)["model.tokenizer"] != manifest.pinned["model.tokenizer"]:
        raise BatchspecError(f"{name} has another tokenizer than the one that the job ran with")
    return token_bytes(checkpoint.tokenizer())
