import os
import subprocess
import sys
from pathlib import Path

import pytest

from batchspec_kernels import Kernels, ReferenceKernels


def operations(table):
    return {name for name in vars(table) if not name.startswith("_")}


def test_every_kernel_has_a_reference():
    assert operations(ReferenceKernels) == operations(Kernels)


def compiled_kernels(capability):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name.lstrip("_") for name in result.stdout.split()}


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_the_large_kernels_fit_the_shared_memory_of_other_gpus(capability):
    assert compiled_kernels(capability) >= {"paged_attention", "expert_matmul", "matmul"}


def test_every_kernel_compiles_for_hopper():
    names = operations(Kernels) - {"select_drafts", "quantize_norm", "gated_delta_rule"}
    names |= {"delta_inputs", "delta_solve", "delta_scan", "delta_outputs", "sum_splits"}
    names |= {"attend_to_prefixes", "specialized_attention"}
    names |= {"cost_drafts", "find_cut", "pack_drafts", "tally_history", "matmul", "gated_matmul"}
    assert compiled_kernels(90) == names
