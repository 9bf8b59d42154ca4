"""`job=export`: a job's rows in the input's order, as Parquet, JSONL or OpenAI's batch format."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from batchspec.cli.status import check_progress
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.output_names import EXPORT, EXPORT_FOLDER
from batchspec.job.interrupts import unwinding_on_signal
from batchspec.job.pinning import moved_checkpoint
from batchspec.output.card.text import Contents, export_card_text
from batchspec.output.export.files import write_jsonl, write_lines, write_parquet
from batchspec.output.export.openai import OpenAIResults
from batchspec.output.export.options import ExportOptions
from batchspec.output.export.rows import ExportRows
from batchspec.output.export.target import FileTarget, FolderTarget
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.stores.location import locate
from batchspec.text.detokenize import token_bytes

log = logging.getLogger(__name__)


def export(
    folder: OutputFolder, manifest: Manifest, options: ExportOptions, model: str | None
) -> None:
    """`model` says where the job's model is, if it has moved."""
    path = options.path or str(folder.path / (EXPORT if options.is_file else EXPORT_FOLDER))
    _check_outside_data(path, folder)
    if options.format == "openai":
        _check_openai(manifest)
    rows, shortfall = _committed_rows(folder, manifest, options)
    target = FileTarget(path) if options.is_file else FolderTarget(path)
    lines = Counter[str]()
    with (
        unwinding_on_signal(),
        target.destination.scratch() as scratch,
        closing(rows.tables(scratch)) as tables,
    ):
        if options.format == "parquet":
            files = write_parquet(tables, rows.schema, options.file_bytes, scratch)
        elif options.format == "jsonl":
            files = write_jsonl(tables, options.file_bytes, scratch)
        else:
            files = write_lines(_openai_lines(tables, manifest, model, lines), None, scratch)
        if isinstance(target, FileTarget):
            target.publish(*files)
        else:
            contents, suffix = Contents(rows.counts, rows.schema, rows.inputs), str(options.format)
            card = export_card_text(manifest, contents, suffix, options.where, shortfall)
            target.publish(files, suffix, card, scratch)

    if options.format == "openai":
        print(f"{lines['all']:,} lines, of which {lines['failed']:,} are errors, are in {path}")
        if manifest.pinned["input.format"] != "openai":
            log.info("they are in OpenAI's batch format; export.format=jsonl writes the job's rows")
        return
    if options.where and not rows.counts["rows"]:
        log.warning("no row meets export.where, so the export is empty")
    print(
        f"{rows.counts['rows']:,} of {rows.committed:,} rows are in {path}"
        + f", in {len(files):,} file{'s' * (len(files) > 1)} with a card" * (not options.is_file)
    )


def _check_outside_data(path: str, folder: OutputFolder) -> None:
    path = path.removeprefix("file://")
    is_comparable = path.startswith("s3://") or "://" not in path
    if is_comparable and folder.is_in_data(locate(path, "export.path")):
        raise BatchspecError(f"{folder.data} is for the job's parts; give another export.path")


def _committed_rows(
    folder: OutputFolder, manifest: Manifest, options: ExportOptions
) -> tuple[ExportRows, str | None]:
    """Returns the rows and, if the job is unfinished, how many of its rows they are."""
    unfinished = check_progress(folder, manifest)
    if unfinished and not options.allow_partial:
        raise Incomplete(f"{unfinished}; export.allow_partial=true would export the finished rows")
    rows, streamed = ExportRows(folder, manifest, options), folder.stream_length()
    if rows.committed == manifest.output_rows(streamed):
        return rows, None
    if not unfinished:
        raise Incomplete(f"a part left {folder.data} during the export")
    shortfall = manifest.shortfall(rows.committed, streamed)
    log.warning("the export is partial: the job has finished %s", shortfall)
    return rows, shortfall


def _openai_lines(
    tables: Iterable[pa.Table], manifest: Manifest, model: str | None, counts: Counter[str]
) -> Iterator[bytes]:
    for line in OpenAIResults(manifest, lambda: _token_bytes(manifest, model)).lines(tables):
        counts.update(all=1, failed=line["error"] is not None)
        yield f"{json.dumps(line)}\n".encode()


def _check_openai(manifest: Manifest) -> None:
    if not manifest.has_completions:
        raise BatchspecError(
            "OpenAI's batch format needs completions, which a recipe or scoring does not keep; "
            "set export.format=parquet or export.format=jsonl"
        )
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
    try:
        checkpoint = moved_checkpoint(manifest, model, "model.tokenizer")
    except BatchspecError as error:
        raise BatchspecError(
            f"log-probabilities need the job's tokenizer, but {error}. If it has moved, set "
            "model.name."
        ) from error
    return token_bytes(checkpoint.tokenizer())
