"""`job=estimate`: projects a job from a trial on a sample of its input, and writes nothing."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from operator import eq
from typing import Any

from batchspec.config.estimate import estimate_config
from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import MAX_ROWS
from batchspec.core.work import Progress
from batchspec.job.estimate.sample import Row, Rows, draw_sample
from batchspec.job.feeding.preprocess import InputPreprocessor
from batchspec.job.job import Job
from batchspec.job.launch.environment import use_local_triton_cache
from batchspec.job.pipeline import ErrorGuard, run_pipeline
from batchspec.job.progress import Meter
from batchspec.job.upstream import check_upstream
from batchspec.output.schema import InputRow
from batchspec.output.shards import Ledger

log = logging.getLogger(__name__)


class _NoWriter:
    seconds_left = math.inf

    def count_step(self, progress: Progress[InputRow]) -> None:
        pass

    def add(self, row: InputRow, completion: Completion) -> None:
        pass

    def commit(self) -> None:
        pass


def estimate(settings: Mapping[str, Any]) -> None:
    options = estimate_config(settings)
    config, seconds = options.job, 60 * options.minutes
    check_upstream(config.input, str(config.output.path))
    job = Job.dry_run(config)
    job.checkpoint.weight_files()  # A download is made once, so it is no part of a shard's start.
    sample = draw_sample(job.source, job.plan, config.input.limit, options.seed, seconds)
    if not sample.rows:
        raise BatchspecError("the job has no rows, so there is nothing to estimate")
    if config.launcher:
        log.warning("the trial runs in this process, not under the job's launcher")
    if config.drafter.kind == "learn":
        log.warning("the trial trains no head, so it projects drafter=learn before its switch")
    use_local_triton_cache(os.environ)

    started = time.monotonic()
    from batchspec.engine.generation import Generation  # Importing torch takes seconds.
    from batchspec.engine.runtime import Runtime
    from batchspec.job.estimate.projection import project
    from batchspec.job.estimate.summary import Summary
    from batchspec.job.estimate.trial import Trial
    from batchspec.job.steps import steps_of
    from batchspec.models.config import read_spec

    preprocessor = InputPreprocessor(job, read_spec(job.checkpoint))
    runtime = Runtime(job.checkpoint, config.model, config.engine, config.drafter)
    generation = Generation[InputRow](runtime, config.sampling, config.logprobs_config)
    steps = steps_of(job, generation, runtime.target.spec, None)
    loading_seconds = time.monotonic() - started

    shared = {} if job.recipe else _shared_tokens(preprocessor, sample.compared)
    samples = sample.drawn_from * config.sampling.n
    trial = Trial(runtime.loop, steps, seconds, samples)
    feed = preprocessor.feed(Ledger(range(MAX_ROWS), config.sampling.n), None, Rows(sample.rows))
    log.info("trying random rows for at most %g minutes", options.minutes)
    meter = Meter(0, None)
    try:
        # A job's order puts short prompts first, and the trial's must stay random.
        run_pipeline(feed.in_input_order(), trial.run, _NoWriter(), meter, ErrorGuard(1, 0))
    finally:
        meter.close()
        runtime.close()

    observed = trial.observations()
    if not observed.steps:
        example = next((f" Row {o.row_index}: {o.error}" for o in observed.outcomes if o.error), "")
        raise BatchspecError(f"no row reached the model within estimate.minutes.{example}")
    projection = project(observed, sample.strata, shared, samples)
    rows, device = sample.drawn_from, runtime.device_name
    print(Summary(options, observed, projection, rows, sample.is_whole, device, loading_seconds))


def _shared_tokens(preprocessor: InputPreprocessor, rows: Sequence[Row]) -> dict[int, int]:
    """Returns, by row, how much of its prompt it would find cached from the row before it."""
    from batchspec_kernels.attention.paging import PAGE_SIZE

    distinct = {row.index: row for row in chain(rows, (r.previous for r in rows)) if row}
    feed = preprocessor.feed(Ledger(range(MAX_ROWS), 1), None, Rows(list(distinct.values())))
    prompts = {work.row_index: work.prompt for work in chain.from_iterable(feed.in_input_order())}
    shared = {}
    for row in rows:
        own, before = prompts[row.index], prompts[row.previous.index] if row.previous else []
        if not isinstance(own, RowError) and not isinstance(before, RowError):
            common = sum(takewhile(bool, map(eq, own, before)))
            shared[row.index] = common - common % PAGE_SIZE
    return shared
