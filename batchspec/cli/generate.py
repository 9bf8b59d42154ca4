"""`job=generate`: run one shard, or what is left of it."""

import logging
import os
from dataclasses import replace
from functools import partial

from batchspec.config.job import JobConfig
from batchspec.job.feeding.preprocess import InputPreprocessor
from batchspec.job.job import Job
from batchspec.job.launch.environment import choose_shard, use_local_triton_cache
from batchspec.job.logs import TO_FILE_ONLY, log_to_folder
from batchspec.job.pinning import library_versions
from batchspec.job.pipeline import ErrorGuard, run_pipeline
from batchspec.job.progress import Meter
from batchspec.output.card.publish import Card
from batchspec.output.folder import OutputFolder
from batchspec.output.schema import InputRow
from batchspec.output.writer import PartWriter

log = logging.getLogger(__name__)


def generate(config: JobConfig) -> None:
    folder = OutputFolder(config.output.path)
    manifest = folder.manifest()
    shard = choose_shard(config.shard, len(manifest.shards) if manifest else None, os.environ)
    name = f"shard {shard.index} of {shard.count}"
    before = folder.committed(manifest, shard) if manifest else None
    finished = before is not None and not before.missing
    job = Job(config, folder, manifest, shard, finished)
    if before:  # This follows the job's checks, since a wrong shard.count makes rows look stray.
        before.checked()
    config = job.config
    if manifest and finished:
        # The task that finished the shard may have been killed before it wrote the dataset card.
        Card(folder, manifest).settle()
        print(f"{name} is already complete in {folder.data}")
        return
    use_local_triton_cache(os.environ)

    # Importing torch and transformers takes seconds, which the paths above need not wait.
    from batchspec.engine.generation import Generation
    from batchspec.engine.runtime import Runtime
    from batchspec.job.steps import steps_of
    from batchspec.models.config import read_spec

    preprocessor = InputPreprocessor(job, read_spec(job.checkpoint))
    if manifest is None:
        preprocessor.try_first_rows()
    model = replace(config.model, dtype=job.dtype)
    runtime = Runtime(job.checkpoint, model, config.engine, config.drafter)
    generation = Generation[InputRow](runtime, config.sampling, config.logprobs_config)
    manifest = job.pin(runtime.dtype_name)
    log_to_folder(folder.logs, f"shard-{shard.index:05d}")
    card = Card(folder, manifest)
    mark_card = partial(card.mark_unfinished, shard.index)
    mark_card()
    confirm = partial(folder.confirm, manifest)

    def writer(next_part: int, **provenance: object) -> PartWriter:
        seconds = config.output.flush_seconds
        provenance["job"] = manifest.job_id
        return PartWriter(
            folder, job.columns, shard.index, next_part, seconds, provenance, mark_card, confirm
        )

    committed = folder.committed(manifest, shard)
    if job.earlier is not None:
        with writer(committed.next_part, kept_from=job.earlier.name) as copier:
            for table in job.earlier.reusable_rows(committed.ledger, config.output.redo or ()):
                copier.add_table(table)
            copier.commit()
        committed = folder.committed(manifest, shard)

    feed = preprocessor.feed(committed.ledger, manifest.created)
    steps = steps_of(job, generation, runtime.target.spec, manifest.created)
    done, counted = committed.ledger.done, committed.counted
    total = done + committed.missing if counted else None
    if config.drafter.kind == "learn":
        from batchspec.learning.head_store import HeadStore
        from batchspec.learning.learner import Learner

        heads, left = HeadStore(folder, shard.index, confirm), total and total - done
        steps = Learner(runtime, config.engine, heads, steps, left).run
    guard = ErrorGuard(
        config.output.max_error_rate,
        manifest.job_rows(folder.stream_length()),
        config.sampling.n,
        done,
        committed.total("errors"),
    )
    facts = {
        "gpu": runtime.device_name,
        "gpus": runtime.gpus,
        "drafter": runtime.speculation,
        "versions": library_versions(),
    }
    log.info("%s: %s rows are done", name, f"{done:,}" + (f" of {total:,}" if counted else ""))
    meter = Meter(done, total)
    try:
        with writer(committed.next_part, **facts) as parts:
            run_pipeline(feed, steps, parts, meter, guard)
        confirm()
        if feed.stream_length is not None:
            folder.record_stream_length(feed.stream_length)
    finally:
        summary = f"{name}: {meter.close()}"
        log.info("%s", summary, extra=TO_FILE_ONLY)
        print(summary)
        card.settle()
        runtime.close()
    capped = committed.total("capped") + meter.capped
    failed = committed.total("errors") + meter.errors
    counts = f"{capped:,} were cut off at the token limit and " * manifest.has_completions
    if job.recipe:
        counts = f"{committed.total('rejected') + meter.rejected:,} were rejected and "
    print(
        f"{name} is complete in {folder.data}: {done + meter.rows:,} rows, of which "
        f"{counts}{failed:,} failed"
    )
