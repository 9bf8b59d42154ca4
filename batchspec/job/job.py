"""Joins a job's settings to its output folder: it plans a new job, or checks a resumed one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any

from batchspec.config.job import JobConfig
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.inputs.files.source import IS_NEW
from batchspec.inputs.plan import InputPlan
from batchspec.inputs.source import Source, open_source
from batchspec.job.continuation import continuing_plan
from batchspec.job.origin import origin_of
from batchspec.job.pinning import (
    job_checkpoint,
    pinned_model,
    pinned_settings,
    pinned_weights,
    resumed_config,
    with_model_tags,
)
from batchspec.job.recipe.load import Recipe, pinned_recipe
from batchspec.job.scoring import answer_column, score_fields
from batchspec.job.upstream import check_upstream
from batchspec.output.derived.records import RecordColumns
from batchspec.output.derived.responses import ResponseColumns
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.reuse import EarlierJob
from batchspec.output.schema import DerivedColumns, OutputColumns
from batchspec.output.shards import Shard
from batchspec.output.stores.location import locate
from batchspec.text.openai_requests import OpenAIRequestParser
from batchspec.text.parsers.response import ResponseParser
from batchspec.text.row_requests import ColumnRequestParser, RequestParser

log = logging.getLogger(__name__)

_MOST_NAMED = 8


class Job:
    """A validated job. Its cheap checks come first, and nothing is written until `pin`."""

    def __init__(
        self,
        config: JobConfig,
        folder: OutputFolder,
        manifest: Manifest | None,
        shard: Shard,
        finished: bool,  # If no row is left, the model and the earlier job may be gone.
    ) -> None:
        config = resumed_config(config, manifest) if manifest else config
        self._folder, self._manifest = folder, manifest
        self._configure(config, shard)
        self.dtype = config.model.dtype
        if manifest:
            self._refuse_changes(manifest, self._settings, [])
            self.dtype = manifest.pinned["model.dtype"] if self.dtype == "auto" else self.dtype
        self._upstream: dict[str, Manifest] = {}
        if not finished:
            folder.store.check()
            if manifest is None:
                self._upstream = check_upstream(config.input, str(folder.path))
        self.source = self._open_source()
        keep_from = None if finished else config.output.keep_from
        self.plan = manifest.input if manifest else self._new_plan(keep_from)
        if 0 in (self.plan.rows, config.input.limit):
            log.warning("the job has no rows, so its output will have no parts")
        self.parser = self._parser()
        if manifest is None and (tagged := with_model_tags(config, self.checkpoint)) is not config:
            self._configure(tagged, shard)
        self.columns = self._columns()
        self.earlier = None if keep_from is None else self._open_earlier(keep_from)
        if manifest:
            now = self._settings | {"model.dtype": self.dtype} | self._model_now(manifest, finished)
            input_changes = self.source.differences(self.plan, manifest.rows_of(shard))
            self._refuse_changes(manifest, now, input_changes)

    @classmethod
    def dry_run(cls, config: JobConfig) -> "Job":
        """The job as if it were new. Neither output.dir nor output.keep_from is opened."""
        return cls(config, OutputFolder(config.output.path), None, Shard(0, 1), finished=True)

    def _configure(self, config: JobConfig, shard: Shard) -> None:
        self.config = config
        self.recipe = Recipe.load(config.recipe, config.output.reasoning) if config.recipe else None
        self._settings = pinned_settings(config, shard.count) | pinned_recipe(self.recipe)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        manifest, model = self._manifest, self.config.model
        if manifest and (manifest.model, manifest.model_revision) == (model.name, model.revision):
            return job_checkpoint(manifest)
        return Checkpoint.find(model.name, model.revision)

    def _open_source(self) -> Source:
        return open_source(self.config.input, str(self._folder.path), self.config.columns)

    def _new_plan(self, keep_from: str | None) -> InputPlan:
        if keep_from is None:
            return self.source.plan()
        earlier = OutputFolder(locate(keep_from))
        return continuing_plan(earlier, self.source, self._settings, list(self._upstream.values()))

    def _model_now(self, manifest: Manifest, finished: bool) -> dict[str, Any]:
        """The model's pinned values as they are now.

        A finished job's own model may have been deleted or be out of reach, so only what can
        still be read is returned.
        """
        now: dict[str, Any] = {}
        try:
            now |= pinned_model(self.config, self.checkpoint)
            now |= pinned_weights(self.checkpoint)
        except (BatchspecError, Incomplete):
            if not finished or manifest.model != self.config.model.name:
                raise
        return now

    def _parser(self) -> RequestParser | None:
        config = self.config
        if self.recipe:
            return None
        if config.input.format == "openai":
            return OpenAIRequestParser(
                config.model.name,
                config.sampling,
                config.output.logprobs_config,
                config.prompt.version,
            )
        if config.input.rows is not None and (config.prompt.columns or not config.prompt.template):
            raise BatchspecError(
                "input.rows gives rows without columns, so it needs a prompt.template that names "
                "nothing but row_index and sample_index"
            )
        return ColumnRequestParser(
            config.prompt, config.sampling, config.sampling_columns, self.plan.schema
        )

    def _columns(self) -> OutputColumns:
        output, truncating = self.config.output, self.config.prompt.truncate is not None
        token_ids, logprobs_config = output.token_ids, self.config.logprobs_config
        if self.config.input.format == "openai":  # Any line may request logprobs.
            token_ids = True
            logprobs_config = replace(logprobs_config, logprobs=True, top_logprobs=1)
        groups: list[DerivedColumns] = [
            RecordColumns(self.recipe.fields) if self.recipe else self._response_columns()
        ]
        if score := self.config.score:
            token_ids = answer_column(score, self.plan.schema) is not None
            groups.append(RecordColumns(score_fields(score)))
        derived, plain = [group for group in groups if group.fields], not (self.recipe or score)
        return OutputColumns(
            self.plan.schema, token_ids, truncating, logprobs_config, derived, completion=plain
        )

    def _response_columns(self) -> ResponseColumns:
        config, output = self.config, self.config.output

        # The writer thread needs its own tokenizer. It is loaded with the first row, because a
        # finished job's model may be gone.
        @cache
        def parser() -> ResponseParser:
            tokenizer = config.prompt.adapted(self.checkpoint.tokenizer())
            return ResponseParser(tokenizer, output.reasoning_tags, reasoning=output.reasoning)

        name, schema = output.parse_json, str(config.sampling.json_schema)
        return ResponseColumns(
            parser,
            reasoning=output.reasoning,
            tool_calls=output.tool_calls or (config.has_tools and config.input.format == "openai"),
            messages=output.messages,
            with_tools=config.has_tools,
            prompt=output.prompt,
            json_column=(name, schema) if name else None,
        )

    def _open_earlier(self, path: str) -> EarlierJob:
        earlier = EarlierJob(
            OutputFolder(locate(path)), self.source, self.plan, self.columns.schema
        )
        self._settings["output.keep_from"] = earlier.identity
        return earlier

    def pin(self, dtype: str) -> Manifest:
        """Write the manifest. Call this once the job can surely run, so a mistake pins nothing."""
        if self._manifest:
            self._folder.confirm(self._manifest)
        self._folder.create()
        if self._manifest:
            return self._manifest
        pinned = self._settings | pinned_model(self.config, self.checkpoint)
        pinned |= pinned_weights(self.checkpoint) | {"model.dtype": dtype}
        model = self.config.model
        files = self.checkpoint.small_files()
        kept = self.earlier.kept_rows(self.config.output.redo or ()) if self.earlier else None
        created, origin = datetime.now(UTC), origin_of(self.config.input, self.plan, self._upstream)
        ours = Manifest(created, model.name, model.revision, files, pinned, self.plan, kept, origin)
        manifest = self._folder.publish_manifest(ours)
        other = manifest.input.difference(self.plan)
        input_changes = [f"another task planned another input: {other}"] if other else []
        if other and self.config.input.allow_partial and manifest.input.schema == self.plan.schema:
            # The input grew between the two tasks' listings, and the first plan holds.
            self.source, self.plan = self._open_source(), manifest.input
            input_changes = self.source.differences(self.plan, range(0))
            if self.earlier:
                self.earlier = self._open_earlier(str(self.config.output.keep_from))
        self._refuse_changes(manifest, pinned, input_changes)
        return manifest

    def _refuse_changes(
        self, manifest: Manifest, now: Mapping[str, Any], input_changes: list[str]
    ) -> None:
        changes, name = manifest.differences(now), self.config.model.name
        if manifest.model != name and any(change.startswith("model.") for change in changes):
            changes.insert(0, f"model.name was {manifest.model!r} and is now {name!r}")
        if changes := changes + input_changes:
            more = [f"and {len(changes) - _MOST_NAMED} more"] if len(changes) > _MOST_NAMED else []
            keep = f", with output.keep_from={self._folder.path}"
            if not input_changes:
                keep += " output.redo=error to keep its rows"
            elif all(change.endswith(IS_NEW) for change in input_changes):
                keep += " 'output.redo=[]' to keep its rows and generate only the new ones"
            else:
                keep = ""
            raise BatchspecError(
                f"{self._folder.path} holds a different job: "
                f"{'; '.join(changes[:_MOST_NAMED] + more)}. "
                f"Restore what changed to resume it, or use a new output.dir{keep}."
            )
