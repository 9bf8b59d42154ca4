"""Hydra's flags, and the settings of each run that a command line asks for."""

import logging
from argparse import ArgumentError, ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchspec.config.compose import compose_settings
from batchspec.config.defaults_list import SearchPath
from batchspec.config.job_file import job_file_text
from batchspec.config.keys import group_options
from batchspec.config.overrides import chosen_job
from batchspec.config.sweep import combinations
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import one_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandLine:
    overrides: Sequence[str]
    config_dirs: Sequence[str]
    multirun: bool
    show: bool  # The settings are printed, and nothing runs.
    section: str | None  # Only this section is printed.

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "CommandLine":
        parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--multirun", "-m", action="store_true")
        parser.add_argument("--cfg", "-c", choices=["job"])
        parser.add_argument("--resolve", action="store_true")  # --cfg always resolves.
        parser.add_argument("--package", "-p")
        parser.add_argument("--config-dir", "-cd", action="append", default=[])
        parser.add_argument("--config-name", "-cn")
        try:
            flags, overrides = parser.parse_known_args(arguments)
        except ArgumentError as error:
            raise BatchspecError(f"{error}; see --help") from None
        if not flags.cfg and (flags.resolve or flags.package):
            raise BatchspecError("--resolve and --package apply only to --cfg job")
        if flags.config_name:
            job = SearchPath(flags.config_dir, "generate").named(flags.config_name)
            overrides.insert(0, f"job={job}")
        elif not any(override.startswith("job=") for override in overrides):
            for path in (Path(folder, "config.yaml") for folder in flags.config_dir):
                if path.is_file():
                    log.warning("%s is read only with --config-name config", path)
        return cls(overrides, flags.config_dir, flags.multirun, bool(flags.cfg), flags.package)

    def runs(self) -> dict[str, dict[str, Any]]:
        """Returns the settings of each run, under a label. Only a sweep has several."""
        if not self.multirun:
            return {"": self._settings(self.overrides, None)}
        runs = {}
        search_path = SearchPath(self.config_dirs, chosen_job(self.overrides))
        for each in combinations(self.overrides, search_path.options):
            label = " ".join([f"#{each.number}", *each.swept])
            name = ",".join(sorted(argument.lstrip("+") for argument in each.swept))
            run = {"num": each.number} | ({"override_dirname": name} if name else {})
            try:
                runs[label] = self._settings(each.arguments, run)
            except BatchspecError as error:
                raise BatchspecError(f"{label}: {error}") from None
        return runs

    def shown(self, runs: Mapping[str, dict[str, Any]]) -> str:
        """Returns what `--cfg job` prints: one YAML document for each run."""
        documents = []
        for label, settings in runs.items():
            if self.section:
                one_of(*settings).check("--package", self.section)
                settings = {self.section: settings[self.section]}
            heading = f"--- {' '.join(label.splitlines())}\n" if label else ""
            documents.append(heading + job_file_text(settings))
        return "".join(documents)

    def _settings(self, overrides: Sequence[str], run: Mapping[str, Any] | None) -> dict[str, Any]:
        settings = compose_settings(overrides, self.config_dirs, run)
        one_of(*group_options("job")).check("command", settings["command"])
        return settings
