"""What a run reports: shrunk and explained findings, honest verdicts, and one result for one seed."""

import errno
from functools import partial

import pytest
import torch

import verify
from tests.fuzz.twins import numerical, small, structural
from verify.device import open_device
from verify.device.faults import NotModelled
from verify.fuzz.entry.api import run_here
from verify.fuzz.examples.subject import RunSettings
from verify.fuzz.inputs.threads import torch_threads
from verify.fuzz.model.contract import make_contract
from verify.fuzz.schedule.job import Job
from verify.run import WorkerSpoiled

ROWS = "m n -> m n"


def check(function, reference=structural.double_reference, signature=ROWS, **options):
    return verify.check(
        function,
        reference,
        signature,
        **{"dtypes": ["float32"], "examples": 20, "device": "cpu", "out": None} | options,
    )


def double(bug):
    return partial(structural.double, bug=bug)


def first_columns_only(x):
    return structural.double(x) * (torch.arange(x.shape[1]) < 100)


def test_a_failure_is_shrunk_merged_confirmed_and_explained():
    result = check(partial(numerical.rms, bug="tail"), numerical.rms_reference, "m n -> m")
    (finding,) = result.findings
    assert finding.example.startswith("x: float32[1, 1] = [[")
    assert finding.count > 10
    assert finding.condition == "only when n is not a multiple of 32"
    assert all(word in finding.message for word in ("exact", "budget", "mpmath confirms"))


@pytest.mark.parametrize(
    ("function", "reference", "signature", "options", "condition"),
    [
        (lambda x: double("")(x) * (len(x) // len(x)), structural.double_reference, ROWS, {"examples": 45}, "m is 0"),
        (first_columns_only, structural.double_reference, ROWS, {}, "n is above 100"),
        (
            partial(numerical.rms, bug="intermediate"),
            numerical.rms_reference,
            "m n -> m",
            {"dtypes": ["float32", "float16"]},
            "the dtype is float16",
        ),
        (
            partial(structural.increment, bug="no restore_value"),
            structural.increment_reference,
            "n -> n",
            {"operands": {"x": verify.Operand(layouts=["contiguous"])}},
            "the call autotunes",
        ),
        (
            partial(structural.increment, bug="grid for other configs"),
            structural.increment_reference,
            "n -> n",
            {"operands": {"x": verify.Operand(layouts=["contiguous"])}},
            "BLOCK=32",
        ),
    ],
)
def test_conditions(function, reference, signature, options, condition):
    assert condition in check(function, reference, signature, **options).findings[0].condition


def test_one_seed_gives_one_result_even_with_saved_failures(tmp_path):
    first, second, other = (
        check(double("writes its input"), examples=6, seed=seed, out=tmp_path) for seed in (1, 1, 2)
    )
    assert first == second and first.verdict == "fail"
    assert other.coverage != first.coverage


def test_saved_failures_run_first_until_the_contract_excludes_them(tmp_path):
    faulty = double("ignores the last stride")
    assert check(faulty, examples=1).passed
    assert not check(faulty, examples=5, out=tmp_path).passed
    assert check(faulty, examples=1, out=tmp_path).verdict == "fail"
    assert check(faulty, examples=1, out=tmp_path, operands={"x": verify.Operand(layouts=["contiguous"])}).passed


def test_a_pass_says_what_it_covered():
    result = check(structural.double, baselines={"rough": lambda x: x * 2.000001})
    (accuracy,) = result.accuracy
    assert result.passed and result.examples == 20 and result.audited == 3 and result.device
    assert accuracy.max_ulp == accuracy.torch_max_ulp == 0 and accuracy.baselines["rough"] > 2
    assert result.coverage.checks["values"] == 20 and "transposed" in result.coverage.layouts


def raising(error):
    def function(x):
        raise error

    return function


@pytest.mark.parametrize(
    ("function", "reference", "reason"),
    [
        (structural.double_reference, structural.double_reference, "launched no Triton kernel"),
        (structural.double, raising(KeyError("w")), "the reference raised on every example: KeyError: 'w'"),
        (raising(NotModelled("tcgen05 is not modelled")), structural.double_reference, "tcgen05"),
        (raising(MemoryError()), structural.double_reference, "out of memory"),
        (structural.double, lambda x: (x * 2 + 1e9) - 1e9, "little was checked"),
    ],
)
def test_what_cannot_be_judged_is_no_pass(function, reference, reason):
    result = check(function, reference, examples=5, operands={"x": verify.Operand(finite=True)})
    assert result.verdict == "unchecked" and not result.passed and reason in result.reason


def test_a_full_disk_is_no_finding():
    with pytest.raises(OSError, match="full"):
        check(raising(OSError(errno.ENOSPC, "full")))


def test_a_dtype_that_the_reference_refuses_is_no_pass():
    result = check(
        structural.double, lambda x: x * 2 if x.dtype == torch.float32 else 1 / 0, dtypes=["float32", "float16"]
    )
    assert result.verdict == "unchecked" and "no example in float16" in result.reason


def test_a_waiver_keeps_the_finding_and_the_other_checks():
    racing = partial(structural.total, bug="plain add")
    result = check(racing, torch.sum, "n -> ", waive={"race": "known", "nondeterministic": "known"})
    assert result.passed and (result.findings[0].severity, result.findings[0].waived) == ("warn", "known")
    assert check(racing, torch.mean, "n -> ", waive={"race": "known"}).verdict == "fail"


def test_a_waiver_does_not_turn_unjudged_or_wrong_values_into_a_pass():
    overreading = check(
        double("reads one too many"),
        examples=3,
        waive={"out-of-bounds": "padded"},
        operands={"x": verify.Operand(layouts=["contiguous"])},
    )
    assert overreading.verdict == "unchecked" and "waived findings" in overreading.reason
    racing = partial(structural.total, bug="last one wins")
    assert (
        check(racing, structural.last_block_total, "n -> ", examples=1, waive={"nondeterministic": "atomics"}).verdict
        == "fail"
    )


def test_an_explicit_tolerance_replaces_the_budget():
    rough, exact = partial(numerical.gelu, bug=True), torch.nn.functional.gelu
    assert check(rough, exact, "n -> n", tolerance=verify.Close(rtol=1e-3, atol=1e-3)).passed
    assert not check(numerical.log1p, torch.log1p, "n -> n", tolerance=verify.Ulp(0.1), examples=2).passed


def test_a_property_judges_results_whose_order_is_free():
    def is_some_blocks_total(result, x):
        return any(result == block.sum() for block in x.split(32)) or not len(x)

    options = {"accept": is_some_blocks_total, "dtypes": ["int32"], "operands": {"x": verify.Operand(min=1, max=99)}}
    free = check(partial(structural.total, bug="last one wins"), None, "n -> ", **options)
    assert free.passed and not free.findings
    assert check(structural.total, None, "n -> ", **options).verdict == "fail"


def test_gradients_get_strided_and_expanded_incoming_gradients():
    result = check(structural.product, torch.mul, "n, n -> n", examples=30)
    assert result.passed and {"stepped gradient", "expanded gradient"} <= result.coverage.layouts.keys()
    partial_gradient = partial(structural.product, bug="no second gradient")
    assert check(partial_gradient, torch.mul, "n, n -> n", operands={"b": verify.Operand(grad=False)}).passed


def inference_only(x):
    assert not x.requires_grad
    return structural.double(x)


def test_a_function_without_a_backward_pass_is_not_failed_for_it():
    refusing = check(inference_only, examples=3)
    assert refusing.passed and any("asking for them raises" in each.message for each in refusing.omissions)
    unseen = check(lambda x: x.clone().copy_(structural.double(x)), examples=3)
    assert unseen.passed and not unseen.findings and "no-gradient" in {each.code for each in unseen.omissions}


def test_an_endless_loop_ends_the_run(monkeypatch):
    monkeypatch.setenv("TRITON_VERIFY_STEP_LIMIT", "100000")
    monkeypatch.setattr("verify.fuzz.examples.examine._SLOW_SECONDS", 0)  # giving the loop up is quick under this limit
    result = check(structural.spin)
    assert result.examples == 1 and "endless loop" in result.findings[0].message


def run(function, seconds=None, **settings):
    contract = make_contract(function, structural.double_reference, ROWS, dtypes=["float32"])
    return run_here(contract, open_device("cpu"), RunSettings(timed=seconds is not None, **settings), Job(seconds))


def test_a_time_budget_that_cuts_the_table_short_is_no_pass():
    result = run(structural.double, seconds=1e-9)
    assert (result.verdict, result.examples) == ("unchecked", 1) and "time ran out after 1" in result.reason


def test_a_cuda_fault_spoils_a_worker_and_ends_a_check():
    fault = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(WorkerSpoiled):
        run(fault, isolated=True)
    (finding,) = run(fault).findings
    assert finding.kind == "crash" and finding.example.startswith("x: float32[")


def tripled(x):
    return structural.double_reference(x) + small.affine(x)


def test_an_error_while_a_failure_is_studied_does_not_cost_the_finding(monkeypatch):
    monkeypatch.setattr("verify.fuzz.findings.diagnose.Shrinker", None)
    result = check(tripled, examples=2)
    assert (result.verdict, result.findings[0].kind) == ("fail", "inaccurate")
    assert any("as first seen" in note and "TypeError" in note for note in result.notes)


def test_the_study_of_a_failure_stops_short_of_dear_sizes():
    lengths = []

    def quadratic(x):
        lengths.append(len(x))
        return (x[:, None] * x[None, :]).sum(1)

    (finding,) = check(small.affine, quadratic, "n -> n", examples=1, gradients=False).findings
    assert finding.kind == "inaccurate"
    assert 256 < max(lengths) < 4096


def test_small_examples_run_on_one_thread_and_the_caller_gets_its_threads_back():
    counts = set()

    def reference(x):
        counts.add(torch.get_num_threads())
        return structural.double_reference(x)

    with torch_threads(2):
        check(lambda x: 2 * x, reference, examples=2)
        assert (counts, torch.get_num_threads()) == ({1}, 2)
