"""From the command line's arguments to a command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from batchspec.cli.demo import demo
from batchspec.cli.export import export
from batchspec.cli.generate import generate
from batchspec.cli.preview import preview
from batchspec.cli.status import status
from batchspec.cli.train_drafter import train_drafter
from batchspec.config.compose import compose_settings
from batchspec.config.job import (
    LocalLauncher,
    SlurmLauncher,
    job_config,
    refuse_other_commands_keys,
)
from batchspec.config.keys import GROUPS, group_options
from batchspec.config.train import train_config
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import FLAG, one_of
from batchspec.job.launch.local import launch_local
from batchspec.job.launch.slurm import launch_slurm
from batchspec.job.pinning import installed_version
from batchspec.output.folder import OutputFolder
from batchspec.output.manifest import Manifest

_COMMANDS = ("demo", "generate", "preview", "status", "report", "export", "train_drafter")
_USAGE = """\
Above are the settings, with your arguments applied. Usage:

  python -m batchspec job=generate model.name=NAME input.path=prompts.parquet output.dir=out
  python -m batchspec job=my_job.yaml [command=COMMAND] [key=value ...]

  job       a YAML file of settings, or a command
  command   {commands}
  drafter   {drafters}
  launcher  {launchers}

Exit status: 0 complete; 2 bad settings or input; 75 interrupted or incomplete, so run it again."""


def dispatch(arguments: Sequence[str]) -> None:
    if "--version" in arguments:
        print(f"batchspec {installed_version('batchspec') or '(not installed)'}")
        return
    given = [argument for argument in arguments if argument not in ("-h", "--help")]
    settings = compose_settings(given)
    command = settings.pop("command")
    one_of(*_COMMANDS).check("command", command)
    if not given or len(given) < len(arguments):
        _print_help(settings)
    elif command == "generate":
        _generate_or_launch(settings)
    elif command == "demo":
        demo(settings)
    elif command == "preview":
        preview(settings)
    elif command == "status":
        if (verify := settings["status"]["verify"]) is not None:
            FLAG.check("status.verify", verify)
        status(*_existing_job(settings, command), verify=bool(verify))
    elif command == "report":
        from batchspec.cli.report import report

        report(*_existing_job(settings, command))
    elif command == "export":
        folder, manifest = _existing_job(settings, command)
        export(folder, manifest, settings["export"]["path"], settings["model"]["name"])
    else:
        train_drafter(train_config(settings))


def _print_help(settings: Mapping[str, Any]) -> None:
    """The usage comes last, where a terminal leaves it in view."""
    print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    options = {f"{group}s": ", ".join(group_options(group)) for group in GROUPS}
    print(_USAGE.format(commands=", ".join(_COMMANDS), **options))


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
    folder = OutputFolder(Path(settings["output"]["dir"]))
    if (manifest := folder.manifest()) is None:
        raise BatchspecError(f"{folder.path} holds no job: no task has written its manifest")
    return folder, manifest
