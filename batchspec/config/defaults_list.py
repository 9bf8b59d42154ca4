"""Asks Hydra which config files make up a job, in what order, and under which keys.

Hydra sees only each file's defaults list. The values are read by `job_file.py`, because OmegaConf
would interpolate a template's `${`, and YAML 1.1 would turn the choice `yes` into true.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchspec.config.job_file import read_settings, read_tree
from batchspec.config.keys import GROUPS, check_option, group_options
from batchspec.config.shipped import CONF
from batchspec.core.errors import BatchspecError

_SCHEME = "batchspec"
_FILE = "_file_"  # A job that is given by its path is this option of the group `job`.
_HEADER = re.compile(rb"(?:\s*#.*\n)*?\s*#\s*@package +([\w.]+)")


@dataclass(frozen=True)
class ConfigFile:
    name: str
    group: str  # This is the folder in which Hydra found the file, such as `drafter`.
    settings: dict[str, Any]  # These are by dotted key. A group's option is under `GROUP.kind`.


class SearchPath:
    """The user's folders of config files: those of `--config-dir`, then the job file's own."""

    def __init__(self, config_dirs: Sequence[str], job: str) -> None:
        self._given = [Path(os.path.expanduser(folder)) for folder in config_dirs]
        for folder in self._given:
            if not folder.is_dir():
                raise BatchspecError(f"--config-dir {folder} is not a folder")
        self._folders, self._job = list(self._given), job
        self._job_file: Path | None = None
        if job not in self.options("job") and os.path.isfile(path := os.path.expanduser(job)):
            self._job_file = Path(path)
            self._folders.append(self._job_file.parent)

    def options(self, group: str) -> list[str]:
        """Returns the shipped options of a group and the user's. A name that is none has none."""
        shipped = group_options(group) if group in (*GROUPS, "job") else []
        own = (path.stem for folder in self._folders for path in (folder / group).glob("*.yaml"))
        return sorted({*shipped, *own})

    def named(self, name: str) -> Path:
        """Returns the user's file with this config name, such as `model/small`."""
        paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self._folders)
        if path := next(filter(Path.is_file, paths), None):
            return path
        raise BatchspecError(f"no --config-dir holds the config {name}")

    def compose(self, choices: Sequence[str]) -> tuple[list[ConfigFile], dict[str, str | None]]:
        """Returns the job's files, the weakest first, and the option chosen for each group.

        `choices` are the command line's overrides of groups, such as `+model=small`.
        """
        if self._job_file is None and self._job not in (jobs := self.options("job")):
            raise BatchspecError(
                f"job={self._job} is neither a file that exists nor one of {', '.join(jobs)}"
            )
        places = [*filter(None, [self._job_file]), *self._folders]
        urls = ",".join(f"'{_SCHEME}://{quote(os.fsencode(place))}'" for place in places)
        job = _FILE if self._job_file else self._job
        overrides = [f"hydra.searchpath=[{urls}]", f"job='{job}'", *choices]
        try:
            with initialize_config_module("batchspec_conf", version_base="1.3"):
                Plugins.instance().register(_DefaultsSource)
                loader = GlobalHydra.instance().config_loader()
                found = loader.compute_defaults_list("config", overrides, RunMode.RUN)
        except RecursionError:
            raise BatchspecError(f"the defaults lists of job={self._job} form a cycle") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise self._explained(error) from None
        files = [
            self._read(each.config_path, each.package)
            for each in found.defaults
            if each.config_path != "config" and not each.config_path.startswith("hydra/")
        ]
        return files, found.overrides.known_choices | {"job": Path(self._job).stem}

    def _read(self, name: str, package: str) -> ConfigFile:
        group, _, option = name.removesuffix(".yaml").rpartition("/")
        if self._job_file and name == f"job/{_FILE}":
            return ConfigFile(self._job, group, read_settings(self._job_file))
        if group not in (*GROUPS, "job") or option not in group_options(group):
            path = self.named(name)
            return ConfigFile(str(path), group, read_settings(path, package))
        for folder in self._given:
            if (hidden := folder / group / f"{option}.yaml").is_file():
                raise BatchspecError(f"{hidden} has the name of batchspec's own {name}: rename it")
        if group in GROUPS:  # The option's defaults are filled in after all files are merged.
            return ConfigFile(name, group, {f"{package}.kind": option})
        return ConfigFile(name, group, read_settings(Path(str(CONF / group / f"{option}.yaml"))))

    def _explained(self, error: Exception) -> BatchspecError:
        if isinstance(error, MissingConfigException):
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            if options := self.options(group) if group else []:
                check_option(group, option, options)
        cause = str(error).partition("Config search path:")[0].replace(f"job/{_FILE}", self._job)
        if isinstance(error, MissingConfigException):
            cause += f"The folders searched are {[str(folder) for folder in self._folders]}."
        return BatchspecError(
            cause if isinstance(error, BatchspecError) else " ".join(cause.split())
        )


class _DefaultsSource(ConfigSource):
    """Shows Hydra the defaults lists of a folder of config files, or of one job file."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._place = Path(unquote(self.path, errors="surrogateescape"))

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((self._place / config_path).glob("*.yaml"))

    def is_config(self, config_path: str) -> bool:
        return not config_path.startswith("hydra/") and self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path, package = self._file(config_path), None
        by_path = path == self._place
        if not by_path and (header := _HEADER.match(path.read_bytes())):
            package = header[1].decode()
        elif config_path.rpartition("/")[0] == "job":  # A job file needs no header.
            package = "_global_"
        entries = [*_defaults(read_tree(path), path, from_root=by_path)]
        # Hydra wants the overrides last.
        entries.sort(key=lambda e: isinstance(e, dict) and next(iter(e)).startswith("override "))
        config = OmegaConf.create({"defaults": entries})
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _file(self, config_path: str) -> Path:
        name = config_path.removesuffix(".yaml")
        return self._place if name == f"job/{_FILE}" else self._place / f"{name}.yaml"

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted(path.stem for path in (self._place / config_path).glob("*.yaml"))


def _defaults(tree: dict[Any, Any], path: Path, from_root: bool) -> Iterator[str | dict[str, Any]]:
    """Yields a file's defaults list in Hydra's spelling, with what its short forms stand for.

    With `from_root`, names are relative to the search path, as they are in a primary config.
    """
    if tree.get("job") in group_options("job"):
        yield f"/job/{tree['job']}"
    chosen = {}
    entries = tree.get("defaults", [])
    for entry in entries if isinstance(entries, list) else [entries]:
        for text, option in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            keywords, space, name = str(text).rpartition(" ")
            bare = name.removeprefix("/")
            if bare == "config" or bare.startswith("hydra/"):
                raise BatchspecError(
                    f"remove {name} from the defaults list of {path}: batchspec's own config "
                    "always comes first, and Hydra's settings do not apply"
                )
            if bare in GROUPS:  # These are in every job's list, so a file can only override them.
                chosen[bare] = str(option)
                continue
            full = f"{keywords}{space}{f'/{bare}' if from_root and bare != '_self_' else name}"
            yield {full: option} if isinstance(entry, dict) else full
    for group in GROUPS:
        if isinstance(option := tree.get(group), str) and option not in group_options(group):
            chosen[group] = option
    yield from ({f"override /{group}": option} for group, option in chosen.items())
