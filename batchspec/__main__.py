"""The command line: turns errors into messages and exit codes."""

import errno
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence

from batchspec.core.errors import EXIT_INCOMPLETE, EXIT_REFUSED, BatchspecError, Incomplete
from batchspec.job.interrupts import exit_at_once, on_signal
from batchspec.job.logs import close_log, log_to_terminal

# Running the job again would not fix these errors, so they count as a refusal.
_LASTING_ERRNOS = (
    errno.EACCES,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.ELOOP,
)

log = logging.getLogger("batchspec")


def main(arguments: Sequence[str]) -> int:
    log_to_terminal()
    with on_signal(exit_at_once):
        try:
            return _run(arguments)
        finally:
            close_log()


def _run(arguments: Sequence[str]) -> int:
    try:
        # This slow import waits until the signal handlers are in place.
        from batchspec.cli.dispatch import dispatch

        dispatch(arguments)
    except BatchspecError as error:
        log.error("error: %s", error)
        return EXIT_REFUSED
    except (Incomplete, OSError) as error:  # An OSError may be a full disk, for example.
        if getattr(error, "errno", None) in _LASTING_ERRNOS:
            log.error("error: %s", error)
            return EXIT_REFUSED
        log.error("incomplete: %s. Run the job again to continue it.", error)
        return EXIT_INCOMPLETE
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1:])
    # Python would wait for a recipe's hung worker, and an idle one would outlive `os._exit`.
    for worker in multiprocessing.active_children():
        worker.kill()
    if status and threading.active_count() > 1:
        # The engine may be in the middle of a step, and Python's shutdown would abort under it.
        sys.stdout.flush()
        logging.shutdown()
        os._exit(status)
    sys.exit(status)
