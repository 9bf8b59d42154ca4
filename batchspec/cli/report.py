"""`job=report`: one self-contained HTML page about the rows committed so far."""

from tqdm import tqdm

from batchspec.core.output_names import REPORT
from batchspec.output.card.publish import Card
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.report.page import render_page
from batchspec.output.report.survey import Survey


def report(folder: OutputFolder, manifest: Manifest) -> None:
    survey = Survey()
    for part in tqdm(folder.parts(), unit="part", disable=None, leave=False):
        survey.add(part, manifest)

    streamed = folder.stream_length()
    most = manifest.job_rows(streamed) * manifest.samples
    counted = manifest.input.rows is not None or streamed is not None
    complete = survey.reasons.total() == most
    expected = most if counted or complete else None
    page = render_page(folder.path.resolve().name, manifest, expected, survey)
    folder.store.write(page, REPORT)
    if complete:
        # The last task may have been killed before it wrote the dataset card.
        Card(folder, manifest).settle()
    print(folder.path / REPORT)
