"""Faults behind a size or a parameter, and what a result says of the code that no example reached."""

import inspect
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import verify
from tests.fuzz.helpers import kinds, replay
from tests.fuzz.twins import paths
from tests.fuzz.twins.paths import doubled, scaled
from verify.fuzz.entry.api import check_contract
from verify.fuzz.inputs.aims import Aim
from verify.fuzz.inputs.declared import domains_of
from verify.fuzz.inputs.example import resized, with_dtype
from verify.fuzz.inputs.probe import probe
from verify.fuzz.inputs.table import Table
from verify.fuzz.model.contract import make_contract

SPLIT_ABOVE = 20 * 1024


def in_a_band(x, faulty):
    row_bytes = x.shape[1] * x.element_size()
    return scaled(x, 2.0 + faulty * (SPLIT_ABOVE < row_bytes <= 2 * SPLIT_ABOVE))


def both_large(x, faulty):
    scale = 2.0
    if x.shape[1] >= 600:  # noqa: SIM102
        if len(x) >= 40:
            scale += faulty
    return scaled(x, scale)


def strided_and_large(x, faulty):
    if x.shape[1] > 3000:
        return scaled(x, 2.0 + faulty * (not x.is_contiguous()))
    return scaled(x)


@pytest.mark.parametrize(
    ("wrapper", "reference", "signature"),
    [
        (in_a_band, doubled, "m n -> m n"),
        (both_large, doubled, "m n -> m n"),
        (strided_and_large, doubled, "m n -> m n"),
        (paths.grouped_sum, lambda x: x.sum(1), "m n -> m"),
    ],
)
def test_the_constants_lead_to_the_fault(search, wrapper, reference, signature):
    assert search(partial(wrapper, faulty=False), reference, signature).passed
    assert kinds(search(partial(wrapper, faulty=True), reference, signature)) == {"inaccurate"}


def test_a_parameter_makes_offsets_negative(search):
    def reference(x, origin):
        return x * torch.div(torch.arange(len(x)) - origin, 64, rounding_mode="trunc")

    params = {"origin": verify.Depends(lambda n: st.integers(0, n))}
    results = [search(partial(paths.phase, faulty=x), reference, "n -> n", params=params) for x in (False, True)]
    assert results[0].passed
    with verify.cpu_device():
        ones = torch.ones(1024)
        miscompiled = not torch.equal(paths.phase(ones, 512, faulty=True), reference(ones, 512))
    assert results[1].passed != miscompiled


def test_an_unreached_launch_is_listed_and_warned_of(search):
    def wrapper(x):
        if x.numel() > 2**27:
            out = torch.empty_like(x)
            paths._affine[(1,)](x, out, 1, 2.0, True)
            return out
        return scaled(x)

    result = search(wrapper, doubled, "m n -> m n", dims={"m": verify.Dim(max=64), "n": verify.Dim(max=4096)})
    first = inspect.getsourcelines(wrapper)[1]
    assert [int(place.rpartition(":")[2]) - first for place in result.coverage.unreached] == [2, 3, 4]
    (warning,) = result.findings
    assert (result.verdict, warning.kind, warning.severity) == ("pass", "unreached", "warn")
    assert warning.location == result.coverage.unreached[1]


def test_a_run_that_stops_at_its_first_failure_warns_of_no_launch():
    def wrapper(x):
        if x.numel() > 2**27:
            paths._affine[(1,)](x, x, 1, 2.0, True)
        return scaled(x) + 1

    result = check_contract(make_contract(wrapper, doubled, "m n -> m n"), device="cpu", out=None, first_failure=True)
    assert result.coverage.unreached and [each.kind for each in result.findings] == ["inaccurate"]


def test_several_unreached_launches_are_one_warning(search):
    def wrapper(x):
        if x.numel() > 2**27:
            paths._affine[(1,)](x, out := torch.empty_like(x), 1, 2.0, True)
            paths._affine[(1,)](out, out, 1, 1.0, True)
            return out
        return scaled(x)

    (warning,) = search(wrapper, doubled, "n -> n", dims={"n": verify.Dim(max=4096)}).findings
    assert f"nor was paths._affine at test_paths.py:{inspect.getsourcelines(wrapper)[1] + 3}" in warning.message


def test_a_dispatchers_other_way_to_launch_is_listed_and_not_warned_of(search):
    def dispatch(kernel, grid, *args):
        if grid is not None:
            kernel[grid](*args)
        else:
            kernel[(1,)](*args)

    def wrapper(x):
        dispatch(paths._affine, (1,), x.contiguous(), out := x.new_empty(x.shape), len(x), 2.0, True)
        return out

    result = search(wrapper, doubled, "n -> n", dims={"n": verify.Dim(1, 8)})
    assert result.passed and not result.findings and result.coverage.unreached


def test_some_programs_of_a_slow_launch_are_judged(search, monkeypatch):
    monkeypatch.setattr("verify.fuzz.running.runs.THRIFTY_SECONDS", 0.005)
    monkeypatch.setattr("verify.fuzz.entry.explore.THRIFTY_SECONDS", 0.005)
    monkeypatch.setattr("verify.fuzz.running.some_programs._WORK", 50_000)
    good, bad = (search(partial(paths.slow_rows, faulty=x), doubled, "n -> n", examples=3) for x in (False, True))
    assert good.passed
    assert good.coverage.sizes["n"][1] < 2000
    assert good.coverage.checks["some programs of a slow launch"]
    assert "programs of a launch that is too slow to run whole" in bad.findings[0].message


def test_a_flat_offset_wraps_unless_the_contract_or_the_wrapper_rules_it_out(search, tmp_path):
    def refusing(x):
        if x.numel() >= 2**31:
            raise ValueError("too large")
        return narrow(x)

    result = search(narrow, doubled, "n -> n", out=tmp_path)
    (finding,) = result.findings
    assert (finding.kind, finding.condition) == ("index-overflow", "from n = 2,147,483,649 on")
    assert finding.source.startswith("tl.store(out_ptr + at")
    assert '"n": verify.Dim(max=1073741824)' in finding.advice
    assert kinds(replay(finding, f"{__file__}:narrow", f"{paths.__file__}:doubled")) == {"index-overflow"}
    assert search(narrow, doubled, "n -> n", dims={"n": verify.Dim(max=2**31)}).passed
    refused = search(refusing, doubled, "n -> n")
    assert refused.passed
    assert any("too large" in each.message for each in refused.omissions)
    assert search(lambda x: scaled(x), doubled, "n -> n").coverage.checks["offsets past 2^31 elements"] == 1


def test_a_wrap_only_warns_if_it_takes_a_sum_along_a_few_endless_rows(search):
    sums = search(paths.sixteen_sums, lambda x: x.sum(1), "16 n -> 16")
    assert [(each.kind, each.severity) for each in sums.findings] == [("index-overflow", "warn")]
    assert kinds(search(narrow, doubled, "16 n -> 16 n")) == {"index-overflow"}


@pytest.mark.parametrize(("dtype", "found"), [("int32", {"index-overflow"}), ("int64", set())])
def test_an_index_points_to_the_end_of_a_huge_table(search, dtype, found):
    operands = {"index": verify.Operand(dtype=dtype, below="v")}
    assert kinds(search(paths.lookup, lambda table, index: table[index], "v 8, n -> n 8", operands=operands)) == found


def test_each_path_gets_rows_that_lie_far_apart(search, monkeypatch):
    aims = [Aim("three or more", layout="far rows"), Aim("long", layout="contiguous"), Aim("tiles")]
    monkeypatch.setattr("verify.fuzz.inputs.table.table_of_aims", lambda *_: aims)
    dims = {"m": verify.Dim(min=3)}
    good, bad = (search(partial(paths.long_rows_in_place, faulty=x), doubled, "m n -> m n", dims=dims) for x in (0, 1))
    assert good.passed
    assert any(each.kind == "index-overflow" and "an offset of 2^31" in each.message for each in bad.findings)


def test_a_path_that_one_example_leaves_with_far_rows_gets_another(search, monkeypatch):
    half = Aim("long", layout="contiguous", dtype="float16")
    aims = [Aim("three or more", layout="far rows"), Aim("long", layout="transposed"), half]
    monkeypatch.setattr("verify.fuzz.inputs.table.table_of_aims", lambda *_: aims)
    monkeypatch.setattr("verify.fuzz.checks.overflow.growths", lambda *_: [])  # a huge tensor shows the same line
    options = {"dims": {"m": verify.Dim(min=3)}, "dtypes": ["float32", "float16"]}
    good, bad = (search(partial(paths.long_rows_by_layout, faulty=x), doubled, "m n -> m n", **options) for x in (0, 1))
    assert good.passed
    assert any(each.kind == "index-overflow" and "an offset of 2^31" in each.message for each in bad.findings)


def narrow(x):
    return scaled(x, wide=False)


def table_sizes(signature, **options):
    contract = make_contract(lambda x: x, lambda x: x, signature, dtypes=["float32"], **options)
    (domain,) = domains_of(contract)
    table = Table(domain, probe(contract.reference, domain), seed=0, gradients=False)
    workloads = [aim for aim in table.aims if aim.shape.split()[0] in ("model", "large", "second")]
    return [table.aimed(aim, 0).sizes for aim in workloads]


def test_a_long_axis_can_trade_places_with_a_short_one():
    (domain,) = domains_of(make_contract(doubled, doubled, "m n -> m n", dtypes=["float32"]))
    wide = Table(domain, probe(doubled, domain), 0, False).aimed(Aim(), 0, sizes={"m": 1, "n": 2**20})
    assert torch.equal(resized(wide, {"m": 2**20, "n": 1}).tensors["x"], wide.tensors["x"][:, :1].expand(2**20, 1))


def test_a_class_of_values_can_be_drawn_again_after_axes_are_dropped():
    (domain,) = domains_of(make_contract(doubled, doubled, "... n -> ... n", dtypes=["float32", "float16"]))
    sizes = {"...0": 2, "...1": 3, "n": 5}
    batch = Table(domain, probe(doubled, domain), 0, False).aimed(Aim(focus="n", rank=2), 0, sizes=sizes)
    assert with_dtype(resized(batch, {"n": 5}), "float16").tensors["x"].shape == (5,)


def test_the_table_has_model_sizes_and_a_large_pair():
    sizes = table_sizes("m n -> m n")
    assert {4096, 32000, 50257, 128256} <= {each["n"] for each in sizes}
    assert any(min(each.values()) > 256 for each in sizes)


def test_large_fixed_sizes_still_get_a_second_batch_with_a_second_chunk():
    dims = {"b": verify.Dim(min=1, max=8), "t": verify.Dim(min=1, max=1024)}
    assert any(each["b"] > 1 and each["t"] > 256 for each in table_sizes("b t 16 128 -> b t 16 128", dims=dims))
