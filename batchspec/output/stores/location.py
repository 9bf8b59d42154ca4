"""From a setting's text to the folder that it names, and to that folder's store."""

import posixpath
import re
from pathlib import Path

from batchspec.core.errors import BatchspecError
from batchspec.output.stores.local import LocalStore
from batchspec.output.stores.protocol import Store
from batchspec.output.stores.s3 import S3Store
from batchspec.output.stores.s3_path import S3Path

Location = Path | S3Path
_S3_URL = re.compile(r"s3://([\w.-]+)(/[^?]*)?")


def locate(text: str, setting: str = "output.dir") -> Location:
    """A local path or an s3:// URL. Messages omit the URL, which may hold a password."""
    scheme, is_url, _ = text.partition("://")
    if not is_url:
        return Path(text)
    if scheme != "s3":
        raise BatchspecError(
            f"{setting} must be on a mounted filesystem or at s3://, not at {scheme}://"
        )
    if (match := _S3_URL.fullmatch(text)) is None:
        raise BatchspecError(
            f"{setting} must look like s3://bucket/folder. The endpoint and the credentials come "
            "from AWS's usual settings, such as AWS_ENDPOINT_URL"
        )
    return S3Path(match[1], posixpath.normpath(match[2] or "/").strip("/"))


def store_at(root: Location) -> Store:
    return LocalStore(root) if isinstance(root, Path) else S3Store(root)
