"""`job=report`: one self-contained HTML page about the rows committed so far."""

import logging
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.core.output_names import REPORT
from batchspec.job.interrupts import unwinding_on_signal
from batchspec.job.pinning import moved_checkpoint
from batchspec.output.card.publish import Card
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.report.data import DataSurvey
from batchspec.output.report.page import Examples, render_page
from batchspec.output.report.repetition import Repetition, scratch_database
from batchspec.output.report.survey import Survey
from batchspec.output.transcripts import TranscriptReader

log = logging.getLogger(__name__)

_NO_TOKENIZER = "Rendered prompts need the job's tokenizer: set model.name to say where it is."


def report(folder: OutputFolder, manifest: Manifest, model: str | None = None) -> None:
    """`model` says where the job's model is, if it has moved."""
    with unwinding_on_signal(), scratch_database() as database:
        survey = Survey(DataSurvey(manifest, Repetition(database)))
        for part in tqdm(folder.parts(), unit="part", disable=None, leave=False):
            survey.add(part, manifest)
        examples = _with_prompts(survey.examples.rows(manifest), folder, manifest, model)

        streamed = folder.stream_length()
        most = manifest.output_rows(streamed)
        complete = survey.reasons.total() == most
        expected = most if manifest.is_counted(streamed) or complete else None
        page = render_page(folder.path.resolve().name, manifest, expected, survey, examples)
    folder.store.write(page, REPORT)
    if complete:
        # The last task may have been killed before it wrote the dataset card.
        Card(folder, manifest).settle()
    print(folder.path / REPORT)


def _with_prompts(
    rows: list[pa.RecordBatch], folder: OutputFolder, manifest: Manifest, model: str | None
) -> Examples:
    """Renders the rows' prompts again, unless the rows hold them or a recipe made them."""
    absent: list[str | None] = [None] * len(rows)
    if not rows or manifest.pinned["output.prompt"] or manifest.pinned["recipe.function"]:
        return Examples(rows, absent)
    try:
        if model is None and not _is_on_disk(manifest):
            raise BatchspecError(f"{manifest.model} is not on this machine")
        checkpoint = moved_checkpoint(manifest, model, "model.tokenizer", "model.chat_template")
        reader = TranscriptReader(folder, manifest, checkpoint.tokenizer())
    except BatchspecError as error:
        log.warning("%s. %s", error, _NO_TOKENIZER)  # The page must not quote a path.
        return Examples(rows, absent, _NO_TOKENIZER)
    return Examples(rows, [reader.prompts(row)[0] for row in rows])


def _is_on_disk(manifest: Manifest) -> bool:
    """A report downloads nothing unless model.name asks for it."""
    if commit := manifest.pinned["model.revision"]:
        return Checkpoint.cached(manifest.model, commit, manifest.model_files) is not None
    return Path(manifest.model).expanduser().is_dir()
