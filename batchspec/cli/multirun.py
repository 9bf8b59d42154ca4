"""`--multirun`: checks every combination of a sweep, and then runs one after another."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchspec.config.estimate import estimate_config
from batchspec.config.job import job_config
from batchspec.config.job_file import job_file_text
from batchspec.config.recipe import check_command
from batchspec.config.train import train_config
from batchspec.core.errors import EXIT_REFUSED, BatchspecError, Incomplete
from batchspec.job.interrupts import on_signal

log = logging.getLogger(__name__)

_JOB_WRITERS = ("generate", "score", "demo", "train_drafter")


def multirun(sweep: Mapping[str, dict[str, Any]]) -> None:
    """`sweep` holds each combination's settings, under a label that names it."""
    _check(sweep)
    statuses: dict[str, int] = {}
    children: list[subprocess.Popen[bytes]] = []
    received: list[signal.Signals] = []

    def pass_on(number: signal.Signals) -> None:
        received.append(number)
        for child in children[-1:]:
            child.send_signal(number)

    with on_signal(pass_on), TemporaryDirectory(prefix="batchspec-sweep-") as folder:
        for label, settings in sweep.items():
            if received:
                break
            log.info("%s", label)
            # A process of its own gives the GPU's memory back when it ends. It reads the settings
            # that were checked, whatever has happened to the job file since.
            (job := Path(folder, "job.yaml")).write_text(job_file_text(settings), "utf-8")
            children.append(subprocess.Popen([sys.executable, "-m", "batchspec", f"job={job}"]))
            if received:  # The signal came while the process was being started.
                children[-1].send_signal(received[0])
            statuses[label] = children[-1].wait()

    if refused := [label for label, status in statuses.items() if status == EXIT_REFUSED]:
        raise BatchspecError(f"refused, for the reasons above: {'; '.join(refused)}")
    if unfinished := [label for label in sweep if statuses.get(label) != 0]:
        raise Incomplete(f"unfinished: {'; '.join(unfinished)}")


def _check(sweep: Mapping[str, dict[str, Any]]) -> None:
    owners: dict[str, str] = {}
    for label, composed in sweep.items():
        settings = dict(composed)
        command = settings.pop("command")
        try:
            _validate(settings, command)
        except BatchspecError as error:
            raise BatchspecError(f"{label}: {error}") from None
        key, place = "output.dir", settings["output"]["dir"]
        if command == "export":
            default = f"{place}/({settings['export']['format'] or 'openai'} export)"
            key, place = "export.path", settings["export"]["path"] or default
        elif command not in _JOB_WRITERS:
            continue
        # Resolving a URL as a path does no harm, since the result is only compared.
        if place and (first := owners.setdefault(os.path.realpath(place), label)) != label:
            raise BatchspecError(
                f"{first} and {label} would both write to {place}. Give each combination its own "
                f"{key}, as in '{key}=out/${{sampling.seed}}' or '{key}=out/${{hydra:job.num}}'"
            )


def _validate(settings: Mapping[str, Any], command: str) -> None:
    """Checks the commands that run for long. The others show their mistakes soon enough."""
    if command in ("generate", "score"):
        check_command(settings, command)
        job_config(settings)
    elif command == "estimate":
        estimate_config(settings)
    elif command == "train_drafter":
        train_config(settings)
