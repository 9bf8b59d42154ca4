"""`job=preview`: the first prompts as the model will see them. It needs no weights."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from batchspec.config.job import JobConfig, job_config
from batchspec.core.errors import RowError
from batchspec.core.options import MAX_ROWS
from batchspec.core.schema import whole
from batchspec.core.work import Work
from batchspec.job.feeding.preprocess import InputPreprocessor
from batchspec.job.job import Job
from batchspec.job.recipe.generate import Prompter
from batchspec.job.recipe.preview import first_calls
from batchspec.output.schema import InputRow

_ROWS = 5
# These are escaped: control characters other than tab and newline, and those that reorder a line.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def preview(settings: dict[str, Any]) -> None:
    if (count := settings["preview"]["rows"]) is not None:
        whole(1, MAX_ROWS).check("preview.rows", count)
    # A given output.dir matters only in that its files are not input.
    output = settings["output"] | {"dir": settings["output"]["dir"] or os.devnull}
    config = job_config(settings | {"output": output, "preview": {"rows": None}})
    job = Job.dry_run(config)

    from batchspec.models.config import read_spec  # imports torch, which takes seconds

    spec = read_spec(job.checkpoint)
    preprocessor = InputPreprocessor(job, spec)
    shown: set[int] = set()
    failed: set[int] = set()
    rows = preprocessor.first_rows(count or _ROWS, config.sampling.n)
    if job.recipe:
        rows = first_calls(job.recipe, Prompter(job.config, job.checkpoint, spec, None), rows)
        columns = ", ".join(f"{field.name}: {field.type}" for field in job.recipe.returns.fields)
        _print(f"--- the recipe's columns ---\n{columns}")
    per_sample = bool(job.parser and job.parser.per_sample)
    for work in rows:
        prompt = work.prompt
        name = f"row {work.row_index}" + f", sample {work.samples[0]}" * per_sample
        if isinstance(prompt, RowError):
            failed.add(work.row_index)
            _print(f"--- {name}: error ---\n{prompt}")
        elif not prompt:
            _print(f"--- {name}: the recipe makes no call ---")
        else:
            text = preprocessor.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
            facts = ", ".join([f"{len(prompt):,} tokens", *_facts(work, config)])
            _print(f"--- {name}: {facts} ---\n{text}")
        shown.add(work.row_index)
    total = "" if job.plan.rows is None else f" of the input's {job.plan.rows:,}"
    _print(
        f"--- {len(shown):,} rows{total}; {len(failed):,} fail; "
        f"the context is {spec.context:,} tokens ---"
    )


def _facts(work: Work[InputRow], config: JobConfig) -> Iterator[str]:
    if work.tag.truncated_tokens:
        yield f"after {work.tag.truncated_tokens:,} were removed"
    for own, usual in [
        (work.sampling, config.sampling),
        (work.logprobs_config, config.output.logprobs_config),
    ]:
        for name, value in asdict(own).items() if own else ():
            if value != getattr(usual, name) and name != "n":
                yield f"{name}={value!r}"


def _print(text: str) -> None:
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
