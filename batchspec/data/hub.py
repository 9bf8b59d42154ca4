"""A `datasets` name: its Parquet files at a pinned revision if it has them, else a stream."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import fsspec
import pyarrow as pa

from batchspec.data.columns import conform, unify
from batchspec.data.files import Files
from batchspec.data.formats.protocol import BATCH_ROWS, Chunk, Wanted
from batchspec.data.input_options import InputOptions
from batchspec.data.plan import InputPlan
from batchspec.digests import digest, sampled_digest
from batchspec.errors import BatchspecError


class DatasetSource:
    def __init__(self, options: InputOptions) -> None:
        self._options, self._name = options, str(options.dataset)
        self._local = os.path.isdir(self._name)
        if self._local and options.revision is not None:
            raise BatchspecError(
                f"input.revision applies to Hub datasets, but {self._name} is a folder"
            )

    def plan(self) -> InputPlan:
        with self._naming():
            builder, split, paths = self._resolve(self._commit)
            config = builder.config
            if builder.name == "parquet" and not (config.columns or config.filters):
                root = _common_root(paths)
                sizes = {path.removeprefix(root).lstrip("/"): _size(path) for path in paths}
                plan = Files(root).plan(sizes)
                return replace(plan, commit=self._commit, root=None if self._local else root)
            stream = builder.as_streaming_dataset(split)
            first = next(_tables(stream), None)
            if first is None:
                raise BatchspecError("it has no rows")
            schema = unify(None, first.schema, self._name)
            return InputPlan(schema, None, self._commit, fingerprint=self._fingerprint(paths))

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        if not self._local:  # the pinned commit cannot change
            return []
        with self._naming():
            *_, paths = self._resolve(None)
            if plan.files is None:
                same = self._fingerprint(paths) == plan.fingerprint
                return [] if same else [f"the files of the input dataset {self._name} have changed"]
            root = _common_root(paths)
            sizes = {path.removeprefix(root).lstrip("/"): _size(path) for path in paths}
            return Files(root).differences(plan, sizes, rows)

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        with self._naming():
            if plan.files is not None:
                root = plan.root or _common_root(self._resolve(None)[2])
                yield from Files(root).read(plan, wanted)
                return
            builder, split, _ = self._resolve(plan.commit)
            start = 0
            for table in _tables(builder.as_streaming_dataset(split)):
                if late := set(table.column_names) - set(plan.schema.names):
                    raise BatchspecError(f"the column {min(late)!r} first appears near row {start}")
                for batch in table.to_batches():
                    yield Chunk(start, conform(batch, plan.schema))
                    start += len(batch)

    @cached_property
    def _commit(self) -> str | None:
        from huggingface_hub import HfApi

        if self._local:
            return None
        return HfApi().dataset_info(self._name, revision=self._options.revision).sha

    def _resolve(self, commit: str | None) -> tuple[Any, str, list[str]]:
        """The builder, the split, and the split's files."""
        try:
            import datasets
        except ImportError:
            raise BatchspecError(
                "install the `datasets` package, or batchspec's extra `all`"
            ) from None
        builder = datasets.load_dataset_builder(self._name, self._options.subset, revision=commit)
        splits = builder.config.data_files or {}
        split = self._options.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise BatchspecError(
                f"it has no split {split!r}; set input.split to one of {[*map(str, splits)]}"
            )
        return builder, str(split), list(splits[split])

    def _fingerprint(self, paths: list[str]) -> str | None:
        if not self._local:
            return None
        digests = []
        for path in paths:
            with open(path, "rb") as file:
                digests.append(sampled_digest(file, os.path.getsize(path), 256))
        return digest(digests)

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # `datasets` passes on whatever its readers and clients raise
            cause = " ".join(str(error).split())
            raise BatchspecError(f"cannot read input.dataset={self._name}: {cause}") from error


def _tables(stream: Any) -> Iterator[pa.Table]:
    yield from stream.with_format("arrow").iter(BATCH_ROWS)


def _common_root(paths: list[str]) -> str:
    return posixpath.commonprefix(paths).rpartition("/")[0]


def _size(url: str) -> int:
    fs, path = fsspec.url_to_fs(url)
    return int(fs.size(path))
