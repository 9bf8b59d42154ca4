"""Where a command's log goes: standard error, and one file for each shard."""

import logging
import os
import sys
from logging.handlers import MemoryHandler
from pathlib import Path

TO_FILE_ONLY = {"file_only": True}  # Pass this as a log call's `extra`.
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


def log_to_file(path: Path) -> None:
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(_FORMAT)
    for held in [handler for handler in _LOG.handlers if isinstance(handler, MemoryHandler)]:
        _LOG.removeHandler(held)
        held.setTarget(file)
        held.close()  # Closing it writes the held records to the file.
    _LOG.addHandler(file)
