import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_wheel_is_complete_and_runs_the_demo_from_any_folder(tmp_path, tiny):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(site)
    assert all(name.startswith("batchspec") for name in names)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    folders = {
        "batchspec": "batchspec",
        "conf": "batchspec_conf",
        "kernels/batchspec_kernels": "batchspec_kernels",
    }
    for folder, package in folders.items():
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        assert {f"{package}/{path.relative_to(source / folder)}" for path in files} <= names

    demo = [sys.executable, "-m", "batchspec", "job=demo", f"model.name={tiny}", "output.dir=out"]
    demo += ["sampling.max_tokens=4", "engine.kv_cache_tokens=1024"]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    }
    printed = subprocess.run(
        demo, cwd=tmp_path, env=env, check=True, capture_output=True, text=True
    )
    assert "8 rows, 0 errors" in printed.stdout


def test_the_data_layer_and_the_command_line_import_no_torch():
    code = "import sys, batchspec.cli.generate; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
