"""What a wheel holds. `nox -s package` goes on to install one and use it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_all_of_verify_and_nothing_else(tmp_path):
    pytest.importorskip("build")
    pytest.importorskip("setuptools", minversion="70.1")
    source = tmp_path / "source"
    for name in ("verify", "kernels", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {str(file.relative_to(source)) for file in source.glob("verify/**/*") if file.is_file()}

    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, cwd=tmp_path, capture_output=True, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        [entry_points] = [wheel.read(name).decode() for name in wheel.namelist() if name.endswith("entry_points.txt")]
    assert "triton-verify = verify.cli:main" in entry_points
    assert "verify.pytest_plugin" in entry_points
