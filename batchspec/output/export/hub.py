"""A dataset on the Hugging Face Hub as an export's destination. The whole export is one commit."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import unquote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, HfFileSystem
from huggingface_hub.hf_api import RepoFile

from batchspec.core.errors import BatchspecError
from batchspec.core.retry import with_backoff
from batchspec.output.export.destination import Change, writing

_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?((?:/[^/]+)*)/?")


class HubDestination:
    def __init__(self, url: str) -> None:
        """Creates the dataset, as a private one, if it does not exist."""
        if not (match := _URL.fullmatch(url)):
            raise BatchspecError("export.path: a Hub dataset is written hf://datasets/OWNER/NAME")
        self._url, self._repo, self._api = url, match[1], HfApi()
        self._branch, self._prefix = unquote(match[2] or "main"), f"{match[3]}/".lstrip("/")
        self._head: str | None = None  # the commit that `sizes` last saw
        with writing(url):
            with_backoff(
                lambda: self._api.create_repo(
                    self._repo, repo_type="dataset", private=True, exist_ok=True
                )
            )

    def sizes(self, *names: str) -> dict[str, int]:
        with writing(self._url):
            files = with_backoff(self._files)
        folders = tuple(f"{name}/" for name in names)
        return {name: size for name, size in files.items() if f"{name}/".startswith(folders)}

    def open(self, name: str) -> BinaryIO:
        path = f"datasets/{self._repo}@{self._head}/{self._prefix}{name}"
        return cast(BinaryIO, HfFileSystem(skip_instance_cache=True).open(path, "rb"))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="batchspec-export-") as folder:
            yield Path(folder)

    def apply(self, changes: Sequence[Change]) -> None:
        """The Hub refuses the commit if the branch has moved since its files were checked."""
        operations = [
            CommitOperationAdd(self._prefix + name, source)
            if source
            else CommitOperationDelete(self._prefix + name, is_folder=False)
            for name, source in dict(changes).items()  # Only a name's last change counts.
        ]
        with writing(self._url):
            with_backoff(
                lambda: self._api.create_commit(
                    self._repo,
                    operations,
                    commit_message="Export from batchspec",
                    repo_type="dataset",
                    revision=self._branch,
                    parent_commit=self._head,
                )
            )

    def _files(self) -> dict[str, int]:
        self._head = self._api.dataset_info(self._repo, revision=self._branch).sha
        tree = self._api.list_repo_tree(
            self._repo, recursive=True, revision=self._head, repo_type="dataset"
        )
        return {
            entry.path.removeprefix(self._prefix): entry.size
            for entry in tree
            if isinstance(entry, RepoFile) and entry.path.startswith(self._prefix)
        }
