"""Reads one file of a Hub dataset at a pinned commit.

The Hub limits calls to its API far more than downloads, and its own filesystem makes some for every
task. The manifest already has each file's name and size, so this makes none.
"""

from typing import Any

from fsspec.spec import AbstractBufferedFile

from batchspec.core.retry import with_backoff


def open_hub_file(dataset: str, commit: str, path: str, size: int) -> Any:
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
