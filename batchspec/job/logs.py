"""Where a command's log goes: standard error, and one file for each shard."""

import logging
import os
import sys
from pathlib import Path

TO_FILE_ONLY = {"file_only": True}  # as a log call's `extra`
_LOG = logging.getLogger("batchspec")
_FORMAT = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _Held(logging.Handler):
    """Keeps what is logged before the output folder exists."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def log_to_terminal() -> None:
    """Call it before the Hub's client is imported, which reads its settings then."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    terminal = logging.StreamHandler(sys.stderr)
    terminal.setFormatter(_FORMAT)
    terminal.addFilter(lambda record: not getattr(record, "file_only", False))
    for handler in _LOG.handlers:
        handler.close()
    _LOG.handlers = [terminal, _Held()]
    _LOG.setLevel(logging.INFO)
    logging.raiseExceptions = False  # a log that cannot be written must not disturb the job


def log_to_file(path: Path) -> None:
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(_FORMAT)
    for held in [handler for handler in _LOG.handlers if isinstance(handler, _Held)]:
        _LOG.removeHandler(held)
        for record in held.records:
            file.handle(record)
    _LOG.addHandler(file)
