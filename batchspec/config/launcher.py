"""The settings of the launchers, which start one process for each unfinished shard."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_SHARDS, Auto, check_whole

# Requeueing and the one-task-a-shard layout depend on these.
_RESERVED = {
    "array",
    "signal",
    "ntasks",
    "ntasks-per-node",
    "nodes",
    "output",
    "error",
    "no-requeue",
}


@dataclass(frozen=True, kw_only=True)
class LocalLauncher:
    devices: Sequence[str] | Auto

    def __post_init__(self) -> None:
        listed = isinstance(self.devices, list) and self.devices
        named = listed and all(re.fullmatch(r"cpu|cuda:\d+", str(d)) for d in self.devices)
        if self.devices != "auto" and not named:
            raise BatchspecError(
                f"launcher.devices must be auto or a list like [cuda:0,cuda:1], "
                f"not {self.devices!r}"
            )
        gpus = [device for device in self.devices if device.startswith("cuda")]
        if gpus and len(set(gpus)) < len(self.devices):
            raise BatchspecError("launcher.devices must be different GPUs, or all cpu")


@dataclass(frozen=True, kw_only=True)
class SlurmLauncher:
    partition: str | None
    account: str | None
    minutes: int
    gpus: int
    cpus: int
    memory: str | None
    parallel: int | None
    warning_seconds: int
    max_requeues: int
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        ranges = {
            "minutes": (1, 10**6),
            "gpus": (0, 1),
            "cpus": (1, 1024),
            "warning_seconds": (1, 65535),
            "max_requeues": (0, 10**6),
        }
        for name, (least, most) in ranges.items():
            check_whole(f"launcher.{name}", getattr(self, name), least, most)
        check_whole("launcher.parallel", self.parallel, 1, MAX_SHARDS, None)
        if self.warning_seconds >= 60 * self.minutes:
            raise BatchspecError("launcher.warning_seconds must be shorter than launcher.minutes")
        if not isinstance(self.options, Mapping):
            raise BatchspecError("launcher.options must be a mapping, like {constraint:h100}")
        given = {"partition": self.partition, "account": self.account, "mem": self.memory}
        for name, value in (given | dict(self.options)).items():
            # Each becomes one line of a batch script.
            if not re.fullmatch(r"[a-z][a-z_-]*", str(name)) or re.search(r"[\r\n]", str(value)):
                raise BatchspecError(f"launcher: {name}={value!r} is not an sbatch option")
            if name.replace("_", "-") in _RESERVED:
                raise BatchspecError(f"launcher.options cannot set {name}: the launcher sets it")


def launcher_options(kind: str, **settings: Any) -> LocalLauncher | SlurmLauncher | None:
    if kind == "none":
        return None
    return LocalLauncher(**settings) if kind == "local" else SlurmLauncher(**settings)
