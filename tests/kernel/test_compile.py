import os
import subprocess
import sys
from pathlib import Path

from batchspec_kernels import Kernels, ReferenceKernels


def operations(table):
    return {name for name in vars(table) if not name.startswith("_")}


def test_every_kernel_has_a_reference():
    assert operations(ReferenceKernels) == operations(Kernels)


def test_every_kernel_compiles_for_hopper():
    script = Path(__file__).with_name("compile_for_hopper.py")
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names = operations(Kernels) - {"select_drafts", "quantize_norm"}
    names |= {"cost_drafts", "find_cut", "pack_drafts", "tally_history", "matmul", "gated_matmul"}
    assert set(result.stdout.split()) == {f"_{name}" for name in names}
