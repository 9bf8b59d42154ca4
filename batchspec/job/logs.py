"""Where a command's log goes: standard error, and one file for each shard."""

import logging
import os
import sys
import threading
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # This module is imported before the signal handlers are set, so must be quick.
    from batchspec.output.stores.location import Location
    from batchspec.output.stores.s3_path import S3Path

TO_FILE_ONLY = {"file_only": True}  # Pass this as a log call's `extra`.
_UPLOAD_SECONDS, _LAST_UPLOAD_SECONDS = 60, 20
_LOG = logging.getLogger("batchspec")
_FORMAT = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


def log_to_terminal() -> None:
    """Log to standard error.

    Call this before huggingface_hub is imported, since it reads its settings on import.
    """
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    terminal = logging.StreamHandler(sys.stderr)
    terminal.setFormatter(_FORMAT)
    terminal.addFilter(lambda record: not getattr(record, "file_only", False))
    for handler in _LOG.handlers:
        handler.close()
    # A MemoryHandler with no target keeps every record, here until the output folder exists.
    _LOG.handlers = [terminal, MemoryHandler(capacity=0)]
    _LOG.setLevel(logging.INFO)
    logging.raiseExceptions = False  # a log that cannot be written must not disturb the job


def log_to_folder(logs: "Location", name: str) -> None:
    """Also log to a file in a job's `logs` folder, starting with the records so far."""
    file: logging.Handler
    if isinstance(logs, Path):
        file = logging.FileHandler(logs / f"{name}.log", encoding="utf-8")
    else:  # An object cannot be appended to, so each run has its own.
        run = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:4]}"
        file = _ObjectHandler(logs / f"{name}-{run}.log")
    file.setFormatter(_FORMAT)
    for held in [handler for handler in _LOG.handlers if isinstance(handler, MemoryHandler)]:
        _LOG.removeHandler(held)
        held.setTarget(file)
        held.close()  # Closing it writes the held records to the file.
    _LOG.addHandler(file)


def close_log() -> None:
    """Call this after the last record. An upload would fail during Python's own shutdown."""
    for handler in _LOG.handlers:
        if isinstance(handler, _ObjectHandler):
            handler.close()


class _ObjectHandler(logging.Handler):
    """Uploads the whole log now and then, from a thread, so that logging never waits."""

    def __init__(self, path: "S3Path") -> None:
        super().__init__()
        self._path, self._lines, self._uploaded = path, list[str](), 0
        self._closing = threading.Event()
        self._uploader = threading.Thread(target=self._keep_uploading, daemon=True)
        self._uploader.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(f"{self.format(record)}\n")

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._uploader.join(_LAST_UPLOAD_SECONDS)
        super().close()

    def _keep_uploading(self) -> None:
        while not self._closing.wait(_UPLOAD_SECONDS):
            self._upload()
        self._upload()

    def _upload(self) -> None:
        if len(lines := self._lines.copy()) > self._uploaded:
            with suppress(OSError):  # Standard error has the same records.
                self._path.call("put_object", Body="".join(lines).encode(errors="backslashreplace"))
                self._uploaded = len(lines)
