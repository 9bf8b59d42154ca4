"""`job=generate`: run one shard, or what is left of it."""

import logging
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from batchspec.commands.job import Job
from batchspec.commands.logs import log_to_file
from batchspec.commands.pipeline import run_pipeline
from batchspec.commands.placement import choose_shard
from batchspec.commands.progress import TO_FILE_ONLY, Meter
from batchspec.config.job import JobConfig
from batchspec.data.columns import OutputColumns
from batchspec.data.feed import Feed, InputRow
from batchspec.data.folder import OutputFolder
from batchspec.data.prompts import PromptEncoder
from batchspec.data.writer import PartWriter

log = logging.getLogger(__name__)

_LIBRARIES = ("batchspec", "torch", "triton", "transformers", "tokenizers", "pyarrow")


def generate(config: JobConfig) -> None:
    folder = OutputFolder(config.output.path)
    manifest = folder.manifest()
    shard = choose_shard(config.shard, len(manifest.shards) if manifest else None)
    job = Job(config, folder, manifest, shard)
    name = f"shard {shard.index} of {shard.count}"
    if manifest and not (committed := folder.committed(manifest, shard)).missing:
        print(f"{name} is already complete: {committed.ledger.done:,} rows in {folder.data}")
        return

    # Importing torch and transformers takes seconds, which the paths above need not wait.
    from batchspec.generation import Generation
    from batchspec.runtime import Runtime

    prompt = config.prompt
    make_encoder = partial(
        PromptEncoder,
        job.checkpoint.tokenizer(),  # the reader's own: tokenizers are not thread-safe
        chat=prompt.chat,
        system=prompt.system,
        add_special_tokens=prompt.add_special_tokens,
    )
    make_encoder()  # refuses wrong settings before the weights load
    runtime = Runtime(job.checkpoint, job.dtype, config.engine, config.drafter)
    generation = Generation[InputRow](runtime, config.sampling)
    manifest = job.pin(runtime.dtype_name)
    log_to_file(folder.logs / f"shard-{shard.index:05d}.log")

    committed = folder.committed(manifest, shard)
    encoder = make_encoder(now=manifest.created)
    feed = Feed(job.source, manifest.input, committed.ledger, job.prompts, encoder)
    writer = PartWriter(
        folder,
        OutputColumns(manifest.input.schema, config.output.token_ids),
        shard.index,
        committed.next_part,
        config.output.flush_seconds,
        {"gpu": runtime.device_name, "drafter": config.drafter.kind, "versions": _versions()},
    )
    counted = manifest.input.rows is not None or folder.stream_length() is not None
    done = committed.ledger.done
    meter = Meter(done, done + committed.missing if counted else None)
    try:
        run_pipeline(feed, generation.run, writer, meter)
    finally:
        summary = f"{name}: {meter.close()}"
        log.info("%s", summary, extra=TO_FILE_ONLY)
        print(summary)
    if feed.stream_length is not None:
        folder.record_stream_length(feed.stream_length)


def _versions() -> dict[str, str | None]:
    def installed(library: str) -> str | None:
        try:
            return version(library)
        except PackageNotFoundError:  # run from a checkout
            return None

    return {library: installed(library) for library in _LIBRARIES}
