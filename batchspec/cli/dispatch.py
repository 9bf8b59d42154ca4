"""From the command line's arguments to a command."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from batchspec.cli.demo import demo
from batchspec.cli.generate import generate
from batchspec.cli.help import help_text
from batchspec.cli.multirun import multirun
from batchspec.cli.preview import preview
from batchspec.cli.status import status
from batchspec.cli.train_drafter import train_drafter
from batchspec.config.command_line import CommandLine
from batchspec.config.job import (
    LocalLauncher,
    SlurmLauncher,
    job_config,
    refuse_other_commands_keys,
)
from batchspec.config.recipe import check_command
from batchspec.config.train import train_config
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import FLAG
from batchspec.job.launch.local import launch_local
from batchspec.job.launch.slurm import launch_slurm
from batchspec.job.pinning import installed_version
from batchspec.output.export.options import ExportOptions
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest
from batchspec.output.stores.location import locate


def dispatch(arguments: Sequence[str]) -> None:
    if "--version" in arguments:
        print(f"batchspec {installed_version('batchspec') or '(not installed)'}")
        return
    if not arguments or {"-h", "--help"} & set(arguments):
        print(help_text())
        if given := [argument for argument in arguments if argument not in ("-h", "--help")]:
            for settings in CommandLine.parse(given).runs().values():
                print("\nYour settings:")
                print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")
        return
    line = CommandLine.parse(arguments)
    runs = line.runs()
    if line.show:
        print(line.shown(runs), end="")
    elif line.multirun:
        multirun(runs)
    else:
        _run(*runs.values())


def _run(settings: dict[str, Any]) -> None:
    command = settings.pop("command")
    if command in ("generate", "score"):
        check_command(settings, command)
        _generate_or_launch(settings)
    elif command == "demo":
        demo(settings)
    elif command == "preview":
        preview(settings)
    elif command == "estimate":
        from batchspec.cli.estimate import estimate

        estimate(settings)
    elif command == "status":
        if (verify := settings["status"]["verify"]) is not None:
            FLAG.check("status.verify", verify)
        status(*_existing_job(settings, command), verify=bool(verify))
    elif command == "report":
        from batchspec.cli.report import report

        report(*_existing_job(settings, command), settings["model"]["name"])
    elif command == "export":
        from batchspec.cli.export import export

        options = ExportOptions(**settings["export"])
        export(*_existing_job(settings, command), options, settings["model"]["name"])
    else:
        train_drafter(train_config(settings))


def _generate_or_launch(settings: Mapping[str, Any]) -> None:
    config = job_config(settings)
    if isinstance(config.launcher, LocalLauncher):
        launch_local(config, settings, config.launcher)
    elif isinstance(config.launcher, SlurmLauncher):
        launch_slurm(config, settings, config.launcher)
    else:
        generate(config)


def _existing_job(settings: Mapping[str, Any], command: str) -> tuple[OutputFolder, Manifest]:
    refuse_other_commands_keys(settings, command)
    if not settings["output"]["dir"]:
        raise BatchspecError("output.dir is not set")
    folder = OutputFolder(locate(settings["output"]["dir"]))
    if (manifest := folder.manifest()) is None:
        raise BatchspecError(f"{folder.path} holds no job: no task has written its manifest")
    return folder, manifest
