"""The card's section on the job's input, and on the jobs that made that input."""

import posixpath
from collections.abc import Iterator

from batchspec.output.card.markdown import code, table
from batchspec.output.manifest import Manifest
from batchspec.output.origin import Origin

_MOST_FILES, _MOST_JOBS = 3, 30


def source_paragraphs(manifest: Manifest) -> Iterator[str]:
    origin, plan = manifest.origin or Origin(None), manifest.input  # An older job has no origin.
    if (rows := manifest.pinned["input.rows"]) is not None:
        yield f"The job read no input: its {rows:,} prompts come from a template."
        return
    facts = [f"at revision {code(plan.commit)}"] if plan.commit else []
    if origin.source:
        facts.insert(0, "the Hub dataset " * origin.on_hub + code(origin.source))
    if plan.files is None:
        facts.append("read as a stream")
    else:
        names = [posixpath.basename(file.name) for file in plan.files]
        facts.append(f"{plan.rows:,} rows in {len(names):,} file{'s' * (len(names) != 1)}")
        if names and names != [origin.source] and not origin.upstream:
            more = ", …" * (len(names) > _MOST_FILES)
            facts[-1] += f" ({', '.join(map(code, names[:_MOST_FILES]))}{more})"
    yield f"The input is {', '.join(facts)}."
    if origin.upstream:
        yield "It comes from these batchspec jobs:"
        yield table(
            ("Steps back", "Job", "Began", "Model", "Its input"),
            (
                (
                    str(job.steps),
                    code(job.folder),
                    job.job_id.partition("T")[0],
                    code(job.model),
                    code(job.source) if job.source else "Not recorded",
                )
                for job in origin.upstream[:_MOST_JOBS]
            ),
        )
        if (left := len(origin.upstream) - _MOST_JOBS) > 0:
            yield f"Another {left:,} jobs are not listed."
