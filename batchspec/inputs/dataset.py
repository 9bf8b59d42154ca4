"""Reads `input.dataset`: its Parquet files at a pinned commit if it has any, else a stream."""

import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from batchspec.core.digests import digest, file_digest
from batchspec.core.errors import BatchspecError
from batchspec.core.retry import reading, with_backoff
from batchspec.inputs.columns import conform, parsing_json, unify_schemas
from batchspec.inputs.files.listing import Listing
from batchspec.inputs.files.source import FileSource
from batchspec.inputs.formats.base import BATCH_ROWS, Chunk, Wanted, rebatch
from batchspec.inputs.growth import current_names, unchanged
from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import PLAN_VERSION, InputPlan

log = logging.getLogger(__name__)


class DatasetSource:
    def __init__(self, options: InputOptions, columns: Sequence[str]) -> None:
        self._options, self._columns, self._name = options, columns, str(options.dataset)
        self._local = os.path.isdir(self._name)
        self._setting = f"input.dataset={self._name}"
        if self._local:
            options.refuse("revision", reason=f"applies to the Hub, but {self._name} is a folder")

    def plan(self) -> InputPlan:
        with reading(self._setting):
            commit = None if self._local else self._commit()
            builder, split, paths = self._resolve(commit)
            if _is_plain_parquet(builder):
                files, folder = self._files(commit, paths)
                return replace(files.plan(), commit=commit, root=folder)
            first = with_backoff(lambda: next(_tables(builder, split), None))
            if first is None:
                raise BatchspecError("it has no rows")
            # A column that is null so far is most likely text.
            fields = [f.with_type(pa.string()) if f.type == pa.null() else f for f in first.schema]
            schema = parsing_json(unify_schemas([(self._name, pa.schema(fields))]))
            dates = [f.name for f in schema if pa.types.is_timestamp(f.type)]
            if dates and builder.name == "json" and builder.config.features is None:
                log.warning(
                    "`datasets` reads %s as timestamps; input.path keeps them as text", dates
                )
            return InputPlan(schema, None, commit, fingerprint=self._fingerprint(paths))

    def differences(self, plan: InputPlan, rows: range) -> list[str]:
        if not self._local:  # The pinned commit cannot change.
            return []
        with reading(self._setting):
            *_, paths = self._resolve(None)
            if plan.files is not None:
                return self._local_files(paths).differences(plan, rows)
            same = self._fingerprint(paths) == plan.fingerprint
            return [] if same else [f"the files of the input dataset {self._name} have changed"]

    def extend(self, earlier: InputPlan) -> InputPlan:
        with reading(self._setting):
            commit = None if self._local else self._commit()
            builder, _, paths = self._resolve(commit)
            counted = earlier.files is not None and _is_plain_parquet(builder)
            if is_comparable := counted and (earlier.commit is None) == (commit is None):
                files, folder = self._files(commit, paths)
        if is_comparable:
            if commit is not None:
                earlier = self._at_commit(earlier, commit, paths)
            return replace(files.extend(earlier), commit=commit, root=folder)
        # An older release may have given a stream other columns, and its plan stays in force.
        is_older = earlier.version < PLAN_VERSION and earlier.commit == commit
        if is_older and not self.differences(earlier, range(0)):
            return earlier
        return unchanged(earlier, self.plan())

    def _at_commit(self, plan: InputPlan, commit: str, paths: list[str]) -> InputPlan:
        """Restates a plan for the current commit, which stands in for its files' fingerprints."""
        root, files = _common_root(paths), plan.files or ()
        old_root = f"hf://datasets/{self._name}@{plan.commit}/{plan.root or ''}".rstrip("/")
        with reading(f"{self._setting} at the earlier job's commit, {plan.commit}"):
            then = _blob_ids(old_root, [file.name for file in files])
        with reading(self._setting):
            now = _blob_ids(root, [path.removeprefix(root).lstrip("/") for path in paths])
        names = zip(files, current_names(then, now), strict=True)
        files = tuple(replace(file, name=name, fingerprint=commit) for file, name in names)
        return replace(plan, files=files, commit=commit)

    def read(self, plan: InputPlan, wanted: Wanted) -> Iterator[Chunk]:
        with reading(self._setting):
            if plan.files is None:
                yield from self._stream(plan)
            elif plan.commit is None:
                yield from self._local_files(self._resolve(None)[2]).read(plan, wanted)
            else:
                sizes = {file.name: file.size for file in plan.files}
                yield from self._hub_files(plan.commit, plan.root or "", sizes).read(plan, wanted)

    def _stream(self, plan: InputPlan) -> Iterator[Chunk]:
        builder, split, _ = self._resolve(plan.commit)
        start = 0
        for table in _resuming(lambda: _tables(builder, split)):
            if late := set(table.column_names) - set(plan.schema.names):
                raise BatchspecError(f"the column {min(late)!r} first appears near row {start}")
            batches = (conform(batch, plan.schema) for batch in table.to_batches())
            yield from rebatch(batches, start, lambda start, stop: True)
            start += len(table)

    def _files(self, commit: str | None, paths: list[str]) -> tuple[FileSource, str | None]:
        """Returns the source for a split's Parquet files, and their folder if it is on the Hub."""
        if commit is None:
            return self._local_files(paths), None
        root = _common_root(paths)
        folder = root.partition(f"@{commit}")[2].lstrip("/")
        return self._hub_files(commit, folder, _sizes(root, paths)), folder

    def _local_files(self, paths: list[str]) -> FileSource:
        root = _common_root(paths)

        def open_file(name: str, seeks: bool) -> Any:
            return open(posixpath.join(root, name), "rb")

        listing = Listing(root, _sizes(root, paths), "parquet", open_file)
        return FileSource(listing, self._options, self._columns)

    def _hub_files(self, commit: str, folder: str, sizes: dict[str, int]) -> FileSource:
        def open_file(name: str, seeks: bool) -> Any:
            return _open_hub_file(self._name, commit, posixpath.join(folder, name), sizes[name])

        listing = Listing(posixpath.join(self._name, folder), sizes, "parquet", open_file)
        return FileSource(listing, self._options, self._columns, version=commit)

    def _commit(self) -> str:
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:  # The cache cannot tell whether it has all of a split's files.
            raise BatchspecError(
                "HF_HUB_OFFLINE is set, and a job's first task needs the Hub to list the files. "
                "Download the dataset, and give its folder as input.dataset"
            )
        revision = self._options.revision
        return str(with_backoff(lambda: HfApi().dataset_info(self._name, revision=revision)).sha)

    def _resolve(self, commit: str | None) -> tuple[Any, str, list[str]]:
        """Returns the `datasets` builder, the split's name and the paths of its files."""
        try:
            import datasets
        except ImportError:
            raise BatchspecError(
                "install the `datasets` package, or batchspec's extra `all`"
            ) from None
        subset = self._options.subset
        builder = with_backoff(
            lambda: datasets.load_dataset_builder(self._name, subset, revision=commit)
        )
        splits = builder.config.data_files or {}
        split = self._options.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise BatchspecError(
                f"it has no split {split!r}; set input.split to one of {[*map(str, splits)]}"
            )
        if builder.name == "csv" and builder.info.features is None:
            # Types guessed from the first rows would turn 007 into 7, and NA into null.
            first = with_backoff(lambda: next(_tables(builder, split), None))
            names = first.column_names if first is not None else []
            strings = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
            builder.config.features = builder.info.features = strings
            builder.config.keep_default_na = False
        return builder, str(split), list(splits[split])

    def _fingerprint(self, paths: list[str]) -> str | None:
        if not self._local:
            return None
        digests = []
        for path in paths:
            with open(path, "rb") as file:
                digests.append(file_digest(file))
        return digest(digests)


def _is_plain_parquet(builder: Any) -> bool:
    return builder.name == "parquet" and not (builder.config.columns or builder.config.filters)


def _tables(builder: Any, split: str) -> Iterator[pa.Table]:
    yield from builder.as_streaming_dataset(split).with_format("arrow").iter(BATCH_ROWS)


def _resuming(open_stream: Callable[[], Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Starts a stream again after a transient fault, and passes over what it has yielded."""
    stream: Iterator[pa.Table] | None = None
    yielded = 0

    def advance() -> pa.Table | None:
        nonlocal stream
        current, stream = stream or islice(open_stream(), yielded, None), None
        table = next(current, None)
        stream = current
        return table

    while (table := with_backoff(advance)) is not None:
        yielded += 1
        yield table


def _common_root(paths: list[str]) -> str:
    return posixpath.commonprefix(paths).rpartition("/")[0]


def _sizes(root: str, paths: list[str]) -> dict[str, int]:
    fs, base = fsspec.url_to_fs(root)
    names = [path.removeprefix(root).lstrip("/") for path in paths]
    return with_backoff(lambda: {name: int(fs.size(f"{base}/{name}")) for name in names})


def _blob_ids(root: str, names: Iterable[str]) -> dict[str, str]:
    """Git's id for the content of each file under a folder of the Hub."""
    fs, base = fsspec.url_to_fs(root)
    return with_backoff(lambda: {name: fs.info(f"{base}/{name}")["blob_id"] for name in names})


def _open_hub_file(dataset: str, commit: str, path: str, size: int) -> Any:
    """Opens one file of a Hub dataset at a pinned commit, without a call to the Hub's API.

    The Hub limits API calls far more than downloads, and its own filesystem makes some in every
    task. They are needless here, since the manifest has each file's name and size.
    """
    from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(dataset, path, revision=commit, repo_type="dataset")
    if isinstance(cached, str):
        return open(cached, "rb")
    if constants.HF_HUB_OFFLINE:
        raise FileNotFoundError("it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set")
    url = hf_hub_url(dataset, path, repo_type="dataset", revision=commit)
    return _HubFile(None, url, size=size)


class _HubFile(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> bytes:
        return with_backoff(lambda: self._get(start, min(end, self.size)))

    def _get(self, start: int, end: int) -> bytes:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = get_session().get(self.path, headers=headers, timeout=timeout)
        response.raise_for_status()
        if len(response.content) != end - start:
            raise OSError(f"asked for {end - start} bytes and got {len(response.content)}")
        return response.content
