"""The CPU device gives the bits that an H200 gave. The recording holds the PTX, so Triton's version plays no part."""

import numpy as np
import pytest

from verify.device import open_device
from verify.hardware import launch
from verify.hardware.case import Tensor
from verify.hardware.compare import with_recording
from verify.hardware.features import feature_cases
from verify.hardware.generator import GROUP
from verify.hardware.instructions import instruction_cases, probe
from verify.hardware.recording import digest

FIXED_CASES = [*instruction_cases(), *feature_cases()]


def differences(entries):
    comparisons = [with_recording(None, entry) for entry in entries]
    return {x.case.name: x.detail for x in comparisons if x.verdict != "identical"}


@pytest.mark.parametrize("group", dict.fromkeys(case.group for case in FIXED_CASES))
def test_fixed_cases(h200, group):
    cases = [case for case in FIXED_CASES if case.group == group]
    entries = [h200[case.name] for case in cases]
    assert [entry.case for entry in entries] == cases, "a case has changed: record it again"
    assert differences(entries) == {}


def test_random_kernels(h200):
    """Those of seed 1 each showed a missing rule of fusing."""
    entries = [entry for entry in h200.values() if entry.case.group == GROUP]
    assert {f"random kernel {index} of seed 1" for index in (79, 282, 477)} < {entry.case.name for entry in entries}
    assert differences(entries) == {}


@pytest.mark.parametrize("name", ["tanh.approx.f32 from 0x40000000", "sin.approx.f32 from 0x30000000"])
def test_whole_ranges(h200, name):
    assert differences([h200[name]]) == {}


@pytest.mark.parametrize(
    "name",
    [
        "dot float8_e4m3fn x float8_e5m2 + float32, wgmma tile, hard values",
        "dot float16 x float16 + float16, mma tile, hard values",
        "dot int8 x int8 + int32, wgmma tile, hard values",
        "dot_scaled e2m1 x e2m1, mma tile",
        "matmul with host descriptors, float16",
        "matmul with kernel descriptors, float16",
        "persistent matmul, flatten=True",
        "device_print int32, hex=True",
    ],
)
def test_the_installed_triton_gives_the_same_bits(h200, name):
    assert digest(launch.run(h200[name].case, open_device("cpu")).outputs) == h200[name].digest


@pytest.mark.parametrize(
    ("opcode", "operand", "result"),
    [
        ("sqrt.rn.f32", np.uint32(0xCBA15365), np.uint32(0x7FFFFFFF)),
        ("abs.f64", np.uint64(0xFFF7FFFFFFFFFFFF), np.uint64(0xFFFFFFFFFFFFFFFF)),
        ("neg.f64", np.uint64(0xFFF8000000000000), np.uint64(0xFFF8000000000000)),
        ("cvt.rm.f16.f64", np.uint64(0xFFF0000000000001), np.uint16(0xFE00)),
        ("cvt.rp.bf16.f64", np.uint64(0xFFF7FFFFFFFFFFFF), np.uint16(0xFFFF)),
        ("cvt.ftz.f64.f32", np.uint32(0xFFC00000), np.uint64(0x7FFFFFFFE0000000)),
    ],
)
def test_the_bits_of_a_nan(opcode, operand, result):
    """Digests leave them out, but a kernel can read them."""
    case = probe(
        opcode,
        f"{opcode} $0, $1;",
        result.dtype.name,
        Tensor(operand.dtype.name, (128,), "count", start=int(operand) - 127),
    )
    assert launch.run(case, open_device("cpu")).outputs[0][-1] == result
