"""Keeps Triton's compiled kernels off a shared home folder, where concurrent writers collide."""

import os
import tempfile
from collections.abc import MutableMapping
from pathlib import Path

from batchspec.core.errors import BatchspecError


def use_local_triton_cache(env: MutableMapping[str, str]) -> None:
    """A requeued task keeps its job id, and so finds its kernels again on the same node."""
    if env.get("TRITON_CACHE_DIR") or env.get("TRITON_HOME"):
        return
    root = Path(env.get("SLURM_TMPDIR") or tempfile.gettempdir(), f"batchspec-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    owner = root.lstat()
    if owner.st_uid != os.getuid() or owner.st_mode & 0o022:  # Triton runs the code it finds there
        raise BatchspecError(f"other users can write to {root}; set TRITON_CACHE_DIR")
    env["TRITON_CACHE_DIR"] = str(root / f"triton-{env.get('SLURM_JOB_ID', 'local')}")
