"""`launcher=local`: one shard process for each GPU of this machine, or each group of them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from batchspec.config.job import JobConfig, LocalLauncher
from batchspec.core.errors import EXIT_REFUSED, BatchspecError, Incomplete
from batchspec.job.interrupts import on_signal
from batchspec.job.launch.environment import spans
from batchspec.job.launch.plan import prepare_launch

_POLL_SECONDS = 0.1


def launch_local(config: JobConfig, settings: Mapping[str, Any], launcher: LocalLauncher) -> None:
    if config.engine.device != "auto":
        raise BatchspecError("launcher=local chooses engine.device; set launcher.devices instead")
    environments = list(_environments(launcher, config.engine.gpus))
    on_gpu = bool(environments[0]["CUDA_VISIBLE_DEVICES"])
    commands = prepare_launch(config, settings, len(environments), on_gpu).commands
    waiting = iter(commands.items())
    children: list[subprocess.Popen[str]] = []
    statuses: dict[int, int] = {}
    received: list[signal.Signals] = []

    def serve(environment: dict[str, str]) -> None:
        for shard, command in waiting:
            if received or EXIT_REFUSED in statuses.values():
                return
            with subprocess.Popen(
                [*command, f"engine.device={'cuda' if on_gpu else 'cpu'}"],
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as child:
                children.append(child)
                for line in child.stdout or ():
                    sys.stderr.write(f"[{shard}] {line}")
            statuses[shard] = child.returncode

    with on_signal(received.append), ThreadPoolExecutor(len(environments)) as pool:
        servers, told = [pool.submit(serve, environment) for environment in environments], 0
        while wait(servers, _POLL_SECONDS).not_done:
            for child in children[told:] if received else ():
                child.send_signal(received[0])
                told += 1
        for server in servers:
            server.result()

    if refused := sorted(shard for shard, status in statuses.items() if status == EXIT_REFUSED):
        raise BatchspecError(f"shards {spans(refused)} were refused, for the reasons above")
    if unfinished := [shard for shard in commands if statuses.get(shard) != 0]:
        raise Incomplete(f"shards {spans(unfinished)} are unfinished")


def _environments(launcher: LocalLauncher, gpus: int) -> Iterator[dict[str, str]]:
    """Each process's environment. It sees only its own GPUs, so it takes no memory on others."""
    if "cpu" in launcher.devices:
        groups = _grouped(launcher.devices, gpus)
        threads = max(1, len(os.sched_getaffinity(0)) // len(groups))
        for _ in groups:
            yield {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        return

    import torch

    count = torch.cuda.device_count()
    auto = launcher.devices == "auto"
    indices = (
        range(count) if auto else [int(name.removeprefix("cuda:")) for name in launcher.devices]
    )
    if not indices or max(indices) >= count:
        hint = "" if count else "; launcher.devices=[cpu,cpu] runs two processes on the CPU"
        raise BatchspecError(
            f"launcher.devices={launcher.devices}, but PyTorch sees {count} GPUs{hint}"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index].strip() if visible else str(index) for index in indices]
    for group in _grouped(names, gpus):
        yield {"CUDA_VISIBLE_DEVICES": ",".join(group)}


def _grouped(devices: Sequence[str], size: int) -> list[Sequence[str]]:
    if len(devices) % size:
        raise BatchspecError(
            f"launcher=local has {len(devices)} devices, which do not form groups of "
            f"engine.gpus={size}; set launcher.devices"
        )
    return [devices[start : start + size] for start in range(0, len(devices), size)]
