"""python -m batchspec job=JOB [key=value ...]

JOB is demo, generate, or the path of a YAML file. Exit status: 0 complete; 2 bad settings or
input; 75 interrupted or incomplete, so run it again.
"""

import logging
import os
import sys
import threading
from collections.abc import Sequence

from batchspec.commands.interrupts import EXIT_INCOMPLETE, exit_at_once, on_signal
from batchspec.commands.logs import log_to_terminal
from batchspec.errors import BatchspecError, Incomplete

EXIT_REFUSED = 2

log = logging.getLogger("batchspec")


def main(arguments: Sequence[str]) -> int:
    log_to_terminal()
    try:
        with on_signal(exit_at_once):
            _run(arguments)
    except BatchspecError as error:
        log.error("error: %s", error)
        return EXIT_REFUSED
    except (Incomplete, OSError) as error:  # a full disk, say
        log.error("incomplete: %s. Run the same command again to continue.", error)
        return EXIT_INCOMPLETE
    return 0


def _run(arguments: Sequence[str]) -> None:
    # Imported once the signal handlers are in place.
    import yaml

    from batchspec.commands.demo import demo
    from batchspec.commands.generate import generate
    from batchspec.config.compose import compose_settings
    from batchspec.config.job import job_config
    from batchspec.options import check_choice

    given = [argument for argument in arguments if argument not in ("-h", "--help")]
    settings = compose_settings(given)
    command = settings.pop("command")
    check_choice("command", command, ("demo", "generate"))
    if not given or len(given) < len(arguments):
        print(__doc__, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), sep="\n")
    elif command == "demo":
        demo(settings)
    else:
        generate(job_config(settings))


if __name__ == "__main__":
    status = main(sys.argv[1:])
    if status and threading.active_count() > 1:
        # The engine may be in the middle of a step, and Python's shutdown would abort under it.
        sys.stdout.flush()
        logging.shutdown()
        os._exit(status)
    sys.exit(status)
