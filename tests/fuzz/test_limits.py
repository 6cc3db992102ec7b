"""Be right, or refuse: a deliberate refusal is a limit, unless the contract names what is refused."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import verify
from verify import Call, Dim, Operand
from verify.fuzz.findings.refusals import _terms
from verify.fuzz.model.kinds import ONLY_INFERRED
from verify.fuzz.model.narrowing import Narrowing
from verify.fuzz.model.observations import Observation, Source, Standing, Ticket
from verify.fuzz.model.terms import ContractTerms
from verify.fuzz.schedule.conclude import _contract
from verify.results.kernels import Finding


@triton.jit
def negate_kernel(x, out, n, EVEN: tl.constexpr = True):
    tl.static_assert(EVEN, "rows come in pairs")
    at = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)
    tl.store(out + at, -tl.load(x + at, at < n), at < n)


def negate(x, **constants):
    out = x.new_empty(x.shape)
    negate_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), out, x.numel(), **constants)
    return out


def check(function, signature="m n -> m n", **options):
    dims = {"m": Dim(max=64), "n": Dim(max=600)} if signature else {}
    defaults = {"dtypes": ["float32"], "dims": dims, "examples": 24, "out": None}
    return verify.check(function, lambda x, **_: -x, signature, **defaults | options)


def limits(result):
    return [each.message for each in result.limits if each.location]


def picky(x):
    assert x.is_contiguous(), "contiguous only"
    if x.shape[1] % 16:
        raise ValueError("whole vectors only")
    return negate(x)


def test_refusals_are_limits_with_lines_and_conditions_and_the_examples_go_where_it_runs():
    result = check(picky)
    assert result.passed and not result.findings and result.examples >= 24
    first = picky.__code__.co_firstlineno
    found = {int(each.location.rpartition(":")[2]) - first: each.message for each in result.limits if each.location}
    assert "the layout of x is transposed, sliced, stepped or expanded" in found[1] and "contiguous only" in found[1]
    assert "n is not a multiple of 16" in found[3] and len(found) == 2


def test_a_bug_behind_a_refusal_is_found():
    def wrong(x):
        assert x.shape[1] % 48 == 0
        return negate(x) + (x.shape[1] > 48)

    assert [each.kind for each in check(wrong, examples=12).findings] == ["inaccurate"]


def test_a_static_assert_is_a_limit_at_its_line():
    result = check(lambda x: negate(x, EVEN=len(x) % 2 == 0), examples=10)
    (limit,) = [each for each in result.limits if each.location]
    assert result.passed and "m is not a multiple of 2" in limit.message and "rows come in pairs" in limit.message
    assert limit.location.endswith(f":{negate_kernel.fn.__code__.co_firstlineno + 2}")


def no_bfloat16(x):
    torch._check(x.dtype != torch.bfloat16)
    return negate(x)


def test_a_dtype_may_be_refused_unless_it_is_listed():
    free, listed = (check(no_bfloat16, dtypes=dtypes, examples=12) for dtypes in (None, ["float32", "bfloat16"]))
    assert free.passed and "the dtype is bfloat16" in limits(free)[0]
    assert [(each.kind, each.condition) for each in listed.findings] == [
        ("exception", "only when the dtype is bfloat16")
    ]
    assert not limits(listed)


def plain_only(x, mode="plain"):
    assert mode == "plain"
    return negate(x)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (no_bfloat16, {"dtypes": ["bfloat16"]}),
        (picky, {"operands": {"x": Operand(layouts=["contiguous", "transposed"])}}),
        (picky, {"dims": {"m": Dim(max=9), "n": Dim(among=[16, 24])}}),
        (picky, {"sizes": [{"m": 2, "n": 24}], "examples": 1}),
        (plain_only, {"params": {"mode": st.sampled_from(["plain", "fancy"])}}),
        (picky, {"signature": None, "like": [Call(torch.ones(2, 24))], "examples": 1}),
    ],
)
def test_what_is_named_may_not_be_refused(function, options):
    result = check(function, **options)
    assert result.verdict == "fail" and result.findings[0].kind == "exception"


def test_refusals_that_leave_little_are_no_pass():
    def rare(x):
        assert (x > 0).all()
        return negate(x)

    result = check(rare, dtypes=None, dims={"m": Dim(min=2, max=9), "n": Dim(min=8, max=64)})
    assert result.verdict == "unchecked" and "refusals left" in result.reason


def test_an_accident_fails_where_the_signature_covers_it_but_warns_at_a_width_of_zero():
    def by(axis):
        return lambda x: negate(x) * (x.shape[axis] // x.shape[axis])

    rows, width = (check(by(axis), examples=24) for axis in (0, 1))
    assert [(each.severity, each.condition[:16]) for each in rows.findings] == [("fail", "only when m is 0")]
    assert width.passed and [(each.severity, each.minor) for each in width.findings] == [("warn", True)]


@pytest.mark.parametrize(
    ("runs", "good", "bad", "terms"),
    [
        (lambda n: n > 0, 16, 0, {"min": 1}),
        (lambda n: n <= 1000, 16, 5000, {"max": 1000}),
        (lambda n: n >= 20, 64, 3, {"min": 20}),
        (lambda n: n % 8 == 0 and 0 < n <= 256, 16, 300, {"multiple_of": 8, "min": 8, "max": 256}),
        (lambda n: n % 3 == 0, 96, 64, {"multiple_of": 3}),
        (lambda n: n % 128 == 0, 128, 5, {"multiple_of": 128}),
        (lambda n: n.bit_count() == 1, 16, 33, {"power_of_two": True}),
        (lambda n: n in (32, 64, 96, 128), 64, 5, {"among": [32, 64, 96, 128]}),
        (lambda n: not 600 < n < 1024, 16, 700, {"max": 600}),
        (lambda n: n == 3, 3, 7, {"among": [3]}),
    ],
)
def test_the_sizes_that_run_become_terms(runs, good, bad, terms):
    assert _terms(runs, good, bad) == terms


@triton.jit
def scale_kernel(x, weight, out, stride):
    at = tl.program_id(0).to(tl.int64)
    factor = tl.load(weight + at)
    tl.store(out + at, tl.load(x + at * stride) * factor)


def scale(x, weight):
    scale_kernel[(len(x),)](x, weight, out := x.new_empty(len(x)), x.stride(0))
    return out


def test_an_ignored_stride_is_one_finding_at_its_load_and_its_declaration_settles_it():
    options = {"dtypes": ["float32"], "dims": {"n": Dim(min=1, max=40)}, "examples": 40, "out": None}
    (finding,) = verify.check(scale, torch.mul, "n, n -> n", **options).findings
    assert "`weight` is read as if it were contiguous" in finding.message and "load(weight" in finding.source
    declared = eval(f"dict({finding.advice.partition('declare ')[2]})")
    assert verify.check(scale, torch.mul, "n, n -> n", **options, **declared).passed


@triton.jit
def borrowing_kernel(x, y, out, x_stride, y_stride):
    at = tl.program_id(0).to(tl.int64)
    left = tl.load(x + at * x_stride)
    right = tl.load(y + at * x_stride)
    tl.store(out + at, left * right)


def test_a_tensor_that_is_read_with_the_strides_of_another_is_told_so():
    def product(x, y):
        borrowing_kernel[(len(x),)](x, y, out := x.new_empty(len(x)), x.stride(0), y.stride(0))
        return out

    options = {"dtypes": ["float32"], "dims": {"n": Dim(min=1, max=40)}, "examples": 40, "out": None}
    (finding,) = verify.check(product, torch.mul, "n, n -> n", **options).findings
    assert "`y` is read with the strides of `x`" in finding.message and finding.source.startswith("right =")
    declared = eval(f"dict({finding.advice.partition('declare ')[2]})")
    assert verify.check(product, torch.mul, "n, n -> n", **options, **declared).passed


def test_a_view_that_stays_in_bounds_gets_its_cause_and_line_from_the_twin():
    @triton.jit
    def corner_kernel(x, out, row_stride, column_stride):
        first = tl.load(x + tl.minimum(row_stride, 0))
        second = tl.load(x + tl.minimum(column_stride, 1))
        tl.store(out, first + second)

    def corner(x):
        corner_kernel[(1,)](x, out := x.new_empty(()), *x.stride())
        return out

    options = {"dims": dict.fromkeys("mn", Dim(min=2, max=9)), "operands": {"x": Operand(layouts=["transposed"])}}
    result = verify.check(corner, lambda x: x[0, 0] + x[0, 1], "m n ->", **options, examples=8, out=None)
    (finding,) = (each for each in result.findings if each.severity == "fail")
    assert finding.cause == "formula" and finding.location and "goes away with x contiguous" in finding.advice


def test_a_size_that_is_taken_for_granted_is_one_finding():
    def function(x):
        negate_kernel[(1,)](x.contiguous(), out := x.new_empty(len(x)), 48)
        return out

    options = {"like": [Call(torch.randn(48))], "dims": {}, "examples": 12}
    (finding,) = check(function, None, **options).findings
    assert "n is not 48" in finding.condition
    assert check(function, None, **options | eval(f"dict({finding.advice.partition('declare ')[2]})")).passed


def test_a_float32_result_only_warns_for_a_dtype_that_was_inferred():
    options = {"like": [Call(torch.randn(8))], "keep": ["shapes"], "examples": 12}
    inferred, listed = (check(lambda x: negate(x.float()), None, **options, dtypes=x) for x in (None, ["float16"]))
    assert inferred.passed and "wrong-dtype" in inferred.contract and listed.verdict == "fail"


def test_a_finding_says_that_the_own_call_passed_and_what_differs():
    call = Call(torch.randn(3, 20))
    (finding,) = check(lambda x: negate(x) + (x.shape[1] > 40), like=[call], examples=12).findings
    assert finding.own_call.startswith("your own call passed; here x is float32[1, 41], not float32[3, 20]")
    assert finding.advice.endswith('dims={"m": verify.Dim(max=64), "n": verify.Dim(max=40)}')


@triton.jit
def _odd_range():
    return tl.arange(0, 3)


@triton.jit
def uncompilable_kernel(x):
    tl.store(x + _odd_range(), 0)


def test_a_compile_error_has_the_line_of_the_function_that_holds_it():
    (finding,) = check(lambda x: uncompilable_kernel[(1,)](x), "2 3 -> 2 3", dims={}, examples=1).findings
    assert finding.source == "return tl.arange(0, 3)" and "does not compile for float32" in finding.message


def test_what_a_module_forgets_in_python_is_not_blamed_on_a_kernel():
    class Counting(torch.nn.Module):
        def __init__(self, counts):
            super().__init__()
            self.counts = counts
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls += self.counts
            return -x if self.counts else negate(x)

    result = verify.check(Counting(0), Counting(1), like=[Call(torch.randn(8))], examples=1, out=None)
    assert [(each.cause, each.location) for each in result.findings] == [("", "")]
    assert "changes `calls`, and your module leaves it alone" in result.findings[0].advice


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: negate(x))

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("inference only")


def test_a_backward_pass_may_be_refused_unless_gradients_are_owed():
    free = check(ForwardOnly.apply, examples=4)
    owed = check(ForwardOnly.apply, examples=4, incoming=Operand(finite=True))
    assert free.passed and "gradients are asked for" in limits(free)[0] and "gradients=False" in free.contract
    assert [each.condition for each in owed.findings] == ["only when gradients are asked for"]


def test_the_contract_waives_an_overflow_that_was_joined_with_another():
    def observed(why):
        finding = Finding("index-overflow", "warn", f"an offset wraps; only a warning, because {why}")
        return Observation(Ticket(Source.TABLE, 0), Standing.COUNTED, findings={why: finding})

    seen = [observed("it takes a huge stride on the last axis"), observed(ONLY_INFERRED["index-overflow"])]
    outline = SimpleNamespace(narrowing=Narrowing(), terms=ContractTerms(), dtypes=[])
    assert "index-overflow" in _contract(outline, seen, [*seen[0].findings.values()], [])
    assert "index-overflow" not in _contract(outline, seen[:1], [*seen[0].findings.values()], [])


def test_the_pasted_contract_leaves_no_refusal():
    options = {"like": [Call(torch.randn(4, 32))], "signature": None, "dtypes": None, "examples": 30}
    first = check(picky, **options)
    pasted = check(picky, **options | eval(f"dict({first.contract})"))
    assert first.passed and len(limits(first)) == 2 and pasted.passed and not pasted.limits


def test_the_contract_leaves_gradients_out_only_if_no_example_has_them():
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: negate(x))
        backward = staticmethod(lambda ctx, incoming: negate(incoming))

    sometimes = check(lambda x: Negate.apply(x) if len(x) % 2 else negate(x))
    assert "gradients=False" in check(negate).contract and "gradients=False" not in sometimes.contract
    assert "the function gives no gradient" in [each.message for each in sometimes.limits]


@triton.jit
def unit_stride_kernel(x, out, stride):
    tl.static_assert(stride == 1)
    at = tl.program_id(0).to(tl.int64)
    tl.store(out + at, -tl.load(x + at))


def test_a_kernel_that_compiles_only_as_the_user_launches_it_gets_no_warning():
    def function(x):
        unit_stride_kernel[(len(x),)](x.contiguous(), out := x.new_empty(len(x)), 1)
        return out

    result = check(function, None, like=[Call(torch.randn(9))], examples=4)
    assert result.passed and not result.findings


def test_a_bound_that_is_a_limit_has_all_its_conditions_and_is_not_called_uncrossed():
    def bounded(x):
        assert 0 < len(x) <= 500
        return negate(x)

    result = check(bounded, "n -> n", dims={"n": Dim(max=5000)}, examples=None)
    (limit,) = limits(result)
    assert result.passed and "n is 0" in limit and "n is above 500" in limit
    assert not [each for each in result.omissions if each.code == "bound"]


def test_a_crash_on_either_of_two_empty_axes_names_both_and_no_relation():
    def function(x):
        return negate(x).view(*x.shape[:2], -1)

    dims = {"m": Dim(max=9), "k": Dim(max=9), "n": Dim(min=1, max=9)}
    (finding,) = check(function, "m k n -> m k n", dims=dims, examples=40).findings
    assert finding.condition.startswith("only when k or m is 0") and " and " not in finding.condition.partition("(")[0]
    assert check(function, "m k n -> m k n", **eval(f"dict({finding.advice.partition('declare ')[2]})")).passed


@triton.jit
def product_kernel(x, y, out):
    at = tl.program_id(0).to(tl.int64)
    left = tl.load(x + at)
    tl.store(out + at, left * tl.load(y + at))


def test_a_wrapper_that_ignores_the_strides_of_two_operands_gets_one_finding():
    def product(x, y):
        product_kernel[(len(x),)](x, y, out := x.new_empty(len(x)))
        return out

    options = {"dtypes": ["float32"], "dims": {"n": Dim(min=1, max=40)}, "examples": 40, "out": None}
    (finding,) = verify.check(product, torch.mul, "n, n -> n", **options).findings
    assert finding.condition == "only when x or y is not contiguous" and "`x`" in finding.message


def test_a_function_that_breaks_on_its_second_call_narrows_nothing():
    seen = set()

    def once(x):
        {True: None}[x.shape not in seen]
        seen.add(x.shape)
        return negate(x)

    result = check(once, None, like=[Call(torch.randn(4, 32))], examples=12)
    assert result.verdict == "fail" and "layouts" not in result.contract and "among" not in result.contract


def test_many_sequences_that_the_reference_pads_are_cut_down_before_they_are_judged():
    def padded(x, starts):
        return torch.nn.utils.rnn.pad_sequence((-x).split(starts.diff().tolist()), batch_first=True)

    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: negate(x))
        backward = staticmethod(lambda ctx, gradient: negate(gradient))

    def function(x, starts):
        return padded(-Negate.apply(x), starts)

    dims = {"t": Dim(among=[8]), "b": Dim(min=1, max=64), "d": Dim(min=1)}
    options = {"dims": dims, "operands": {"starts": Operand(offsets="t")}, "dtypes": ["float32"], "examples": 12}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("verify.fuzz.examples.examine._MOST_UNFORESEEN", 2**10)
        result = verify.check(function, padded, "t d, b+1 -> b ? d", out=None, **options)
    assert result.passed and any("gigabytes" in each.message for each in result.omissions)


def test_the_contract_can_be_pasted_after_another_rank_was_refused():
    def function(x):
        flat = x.view(-1, x.shape[-1]) if x.is_contiguous() and x.numel() else x
        assert x.dim() == 2
        return negate(flat)

    options = {"like": [Call(torch.randn(4, 32))], "signature": None, "examples": None}
    first = check(function, **options)
    pasted = check(function, **options | eval(f"dict({first.contract})"))
    assert first.passed and limits(first) and pasted.passed and not limits(pasted)
    assert pasted.coverage.sizes["n"][1] > 32
