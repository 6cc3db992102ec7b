"""The Liger example, on the CPU device. Liger is not a dependency, so these tests need it installed."""

import runpy
from importlib import metadata, util
from pathlib import Path

import pytest

import verify
from verify.fuzz.api import check_contract
from verify.fuzz.contract import declared
from verify.loading import import_file

EXAMPLES = Path(__file__).parents[1] / "examples"
DOCUMENTED = "0.8.7"

pytestmark = pytest.mark.skipif(
    not util.find_spec("liger_kernel") or metadata.version("liger-kernel") != DOCUMENTED,
    reason=f"needs liger-kernel {DOCUMENTED}",
)


def test_twelve_ops_are_declared_and_run_forward_and_backward():
    with verify.cpu_device():
        contracts = declared(import_file(EXAMPLES / "liger.py"))
    assert len(contracts) == 12
    assert check_contract(contracts["softmax"], examples=3, device="cpu", out=None).passed
    failed = check_contract(contracts["cross_entropy"], examples=20, device="cpu", out=None, first_failure=True)
    assert [finding.kind for finding in failed.findings] == ["gradient"]


def test_every_documented_finding_shows():
    with verify.cpu_device(), pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(EXAMPLES / "liger_findings.py"), run_name="__main__")
    assert not stopped.value.code
