"""Bugs whose trigger no contract declares. Each wrapper is right unless `bug` names a fault."""

import enum
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import verify
from tests.fuzz.helpers import check, kinds, left_out, replay
from verify.reach.compared import Code

explore = partial(check, examples=50, dims={"n": verify.Dim(max=300)})


def warnings(result):
    return [finding for finding in result.findings if finding.severity == "warn"]


@triton.jit
def affine_kernel(x_ptr, b_ptr, out_ptr, total, width, scale, rectify):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    y = tl.load(x_ptr + at, at < total).to(tl.float32) * scale
    if b_ptr is not None:
        y += tl.load(b_ptr + at % width, at < total).to(tl.float32)
    tl.store(out_ptr + at, tl.where((rectify != 0) & (y < 0), 0.0, y), at < total)


def affine(x, bias=None, scale=1.0, rectify=False):
    out, bias = x.new_empty(x.shape), None if bias is None else bias.contiguous()
    if x.numel():
        grid = (triton.cdiv(x.numel(), 128),)
        affine_kernel[grid](x.contiguous(), bias, out, x.numel(), x.shape[-1], float(scale), int(rectify))
    return out


class Activation(enum.Enum):
    NONE = 0
    RELU = 1


def layer_reference(x, bias=None, scale=1.0, act="none", last=Activation.NONE):
    y = x * scale if bias is None else x * scale + bias
    return y.relu() if act == "relu" or last is Activation.RELU else y


def right_layer(x, bias=None, scale=1.0, act="none", last=Activation.NONE):
    return affine(x, bias, scale, act == "relu" or last is Activation.RELU)


def scales_the_bias(x, bias=None, scale=1.0, act="none", last=Activation.NONE):
    return right_layer(x, None if bias is None else bias * scale, scale, act, last)


def forgets_the_string(x, bias=None, scale=1.0, act="none", last=Activation.NONE):
    return right_layer(x, bias, scale, "none", last)


def forgets_the_member(x, bias=None, scale=1.0, act="none", last=Activation.NONE):
    return right_layer(x, bias, scale, act)


def refuses_relu(x, act="none"):
    assert act == "none"
    return affine(x)


def test_a_right_function_passes_with_every_keyword_and_the_one_shape_of_bias_that_it_means():
    result = explore(right_layer, layer_reference, "m n -> m n")
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.coverage.checks["other keywords"] > 10


@pytest.mark.parametrize(
    ("function", "shown"),
    [(scales_the_bias, "bias: float32[1]"), (forgets_the_string, "act = 'relu'"), (forgets_the_member, "RELU")],
)
def test_a_keyword_bug_is_shrunk_saved_and_replayed(function, shown, tmp_path):
    finding = explore(function, layer_reference, "m n -> m n", out=tmp_path).findings[0]
    assert finding.severity == "fail"
    assert shown in finding.example
    assert "x: float32[1, 1]" in finding.example
    assert replay(finding).verdict == "fail"
    assert replay(finding, function=f"{__file__}:right_layer").verdict == "pass"


def test_a_positional_argument_of_an_example_call_varies(tmp_path):
    call = verify.Call(torch.randn(3, 5), None, 1.0, "none")
    finding = check(forgets_the_string, layer_reference, like=call, examples=50, out=tmp_path).findings[0]
    assert (finding.severity, "act = 'relu'" in finding.example) == ("fail", True)
    assert replay(finding).verdict == "fail"


@pytest.mark.parametrize("terms", [{"keep": ["act"]}, {"keep": ["keywords"]}, {"params": {"act": "none"}}])
def test_what_is_kept_or_fixed_stays(terms):
    assert explore(forgets_the_string, layer_reference, "n -> n", **terms).verdict == "pass"


def test_a_refused_value_is_a_limit():
    result = explore(refuses_relu, layer_reference, "n -> n")
    assert result.verdict == "pass"
    assert any("act='relu'" in limit.message for limit in result.limits)


def test_a_reference_that_swallows_keywords_takes_none():
    assert explore(right_layer, lambda x, **_: x.clone(), "n -> n").verdict == "pass"


def test_a_keyword_that_makes_the_reference_random_does_not_block_the_pass():
    def reference(x, p=0.0):
        return torch.nn.functional.dropout(x, p).clone()

    assert explore(lambda x, p=0.0: affine(x), reference, "n -> n").verdict == "pass"


def test_a_whole_number_is_also_passed_as_an_int():
    def scaled(x, scale):
        return affine(x, scale=scale if isinstance(scale, float) else 1.0)

    result = explore(scaled, lambda x, scale: x * scale, "n -> n", params={"scale": 2.0})
    assert "scale = 2\n" in result.findings[0].example + "\n"


def hands_the_scale_on(x, scale):
    out = x.new_empty(x.shape)
    affine_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), None, out, len(x), len(x), scale, 0)
    return out


def test_a_tensor_for_a_float_is_a_limit_unless_the_annotation_allows_it():
    def promises(x, scale: float | torch.Tensor):
        return hands_the_scale_on(x, scale)

    def scaled(function):
        return explore(function, lambda x, scale: x * scale, "n -> n", params={"scale": 0.5})

    result = scaled(hands_the_scale_on)
    assert (result.verdict, result.findings) == ("pass", [])
    assert any("scale as a tensor" in limit.message for limit in result.limits)
    assert "annotation allows" in warnings(scaled(promises))[0].message


def test_one_operand_is_kept_in_another_dtype():
    def reinterprets(x, bias):
        return affine(x, bias.contiguous().view(x.dtype)[: len(bias)] if len(bias) else bias)

    def reference(x, bias):
        return (x.float() + bias).to(x.dtype)

    assert not explore(
        lambda x, bias: affine(x, bias), reference, "m n, n -> m n", dtypes=["float32", "float16"]
    ).findings
    result = explore(reinterprets, reference, "m n, n -> m n", dtypes=["float32", "float16"])
    assert kinds(result)
    assert "x: float16" in result.findings[0].example
    assert "bias: float32" in result.findings[0].example


def test_arithmetic_on_integers_in_float32_is_a_limit():
    result = explore(lambda x: affine(x, scale=3), lambda x: x * 3, "n -> n", dtypes=None)
    assert (result.verdict, result.findings) == ("pass", [])
    assert any("in int64" in limit.message for limit in result.limits)
    assert "in float64" in left_out(result, "values")


def test_integers_that_a_copy_rounds_warn():
    result = explore(lambda x: affine(x), lambda x: x.clone(), "n -> n", dtypes=None)
    assert result.verdict == "pass"
    assert any("x: int64" in finding.example for finding in warnings(result))


def test_another_rank_warns():
    def by_rows(x, bias):
        return affine(x.reshape(len(x), x.shape[1:].numel()), bias).view(x.shape) if x.shape[-1] else x.clone()

    result = explore(by_rows, lambda x, bias: x + bias, "m n, n -> m n")
    assert result.verdict == "pass"
    assert any("every rank" in finding.message for finding in warnings(result))


@pytest.mark.parametrize("forgetful", [False, True])
def test_an_axis_is_added_at_the_end_where_the_reference_flattens_those(forgetful):
    def by_channels(x, bias):
        flat = x.flatten(2)
        length = x.shape[-1] if forgetful else flat.shape[-1]
        shift = bias.repeat_interleave(length).repeat(flat.shape[-1] // length)
        return affine(flat.flatten(1), shift).view(x.shape)

    def reference(x, bias):
        return (x.flatten(2) + bias[:, None]).view(x.shape)

    result = explore(by_channels, reference, "b c n, c -> b c n", dims=dict.fromkeys("bcn", verify.Dim(min=1, max=9)))
    assert result.passed and any("every rank" in finding.message for finding in warnings(result)) == forgetful


@triton.jit
def pick_kernel(x_ptr, label_ptr, out_ptr, n, skipped):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(label_ptr + row)
    tl.store(out_ptr + row, tl.load(x_ptr + row * n + label, label != skipped, other=0.0))


@pytest.mark.parametrize(("skipped", "verdict"), [(-100, "pass"), (-1, "fail")])
def test_a_sentinel_that_the_reference_tests_for_is_drawn(skipped, verdict):
    def pick(x, label):
        out = x.new_empty(len(x))
        pick_kernel[(len(x),)](x.contiguous(), label.contiguous(), out, x.shape[1], skipped)
        return out

    def reference(x, target):
        valid = target != -100
        return torch.where(valid, x.gather(1, (target * valid).long()[:, None])[:, 0], 0)

    terms = {"operands": {"label": verify.Operand(below="n")}, "dims": {x: verify.Dim(min=1, max=70) for x in "mn"}}
    assert explore(pick, reference, "m n, m -> m", **terms).verdict == verdict


@triton.jit
def copy_kernel(x_ptr, out_ptr, n):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, tl.where(x == 777.25, 0.0, x), at < n)


def test_a_constant_that_the_kernel_compares_with_is_drawn():
    def copy(x):
        out = x.new_empty(x.shape)
        copy_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), out, len(x))
        return out

    assert Code(copy).kernel_constants() == ({777.25}, set())
    assert "777.25" in explore(copy, torch.clone, "n -> n").findings[0].example


@triton.jit
def peak_kernel(x_ptr, out_ptr, n, hole):
    row, peak = tl.program_id(0).to(tl.int64), tl.full((256,), float("-inf"), tl.float32)
    for start in range(0, n, 256):
        col = start + tl.arange(0, 256)
        peak = tl.maximum(peak, tl.load(x_ptr + row * n + col, (col < n) & (col != hole), float("-inf")))
    tl.store(out_ptr + row, tl.max(peak))


@pytest.mark.parametrize("loses", [False, True])
def test_an_element_lost_between_two_halves_gets_the_deciding_value(loses):
    def peak(x):
        out, n = x.new_empty(len(x)), x.shape[1]
        peak_kernel[(len(x),)](x.contiguous(), out, n, n // 2 if loses and n > 2000 and n % 2 else -1)
        return out

    terms = {"dims": {"m": verify.Dim(max=8), "n": verify.Dim(min=1, max=9000)}}
    result = explore(peak, lambda x: x.amax(1), "m n -> m", operands={"x": verify.Operand(finite=True)}, **terms)
    assert result.verdict == ("fail" if loses else "pass")
    assert "deciding value" in (result.findings[0].message if loses else str(result.coverage.checks))


@triton.jit
def sample_kernel(x_ptr, out_ptr, n, seed, slack):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    x = tl.load(x_ptr + row * n + col, col < n, float("-inf"))
    sums = tl.cumsum(tl.exp(x - tl.max(x)), 0)
    point = tl.rand(seed, row) * tl.max(sums)
    tl.store(out_ptr + row, tl.minimum(tl.sum(((sums < point) | ((sums == point) & (slack == 0))).to(tl.int32)), n - 1))


@pytest.mark.parametrize("slack", [0, 1])
def test_a_sampler_of_unbounded_logits_meets_the_least_draw(slack):
    def sample(x, *, seed):
        out = torch.empty(len(x), dtype=torch.int64, device=x.device)
        sample_kernel[(len(x),)](x.contiguous(), out, x.shape[1], seed, slack, num_warps=1)
        return out

    def reference(x):
        return torch.multinomial(x.softmax(-1), 1)[:, 0]

    dims = {"m": verify.Dim(min=1, max=70), "n": verify.Dim(min=1, max=16)}
    result = explore(sample, reference, "m n -> m", dims=dims, random="seed")
    assert result.verdict == ("fail" if slack else "pass"), left_out(result)
    assert (
        "every random word all zeros" in result.findings[0].message
        if slack
        else "extreme draws" in result.coverage.checks
    )


def test_none_is_passed_for_a_tensor_of_the_example_call():
    def needs_a_bias(x, bias=None):
        return affine(x, torch.ones_like(x[0]) if bias is None else bias)

    call = verify.Call(torch.randn(3, 5), torch.randn(5))
    result = check(needs_a_bias, layer_reference, like=call, examples=50, keep=["shapes", "layouts", "dtypes"])
    assert "bias = None" in result.findings[0].example


@triton.jit
def spread_kernel(x_ptr, index_ptr, out_ptr, ADD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64)
    place = out_ptr + tl.load(index_ptr + at)
    if ADD:
        tl.atomic_add(place, tl.load(x_ptr + at))
    else:
        tl.store(place, tl.load(x_ptr + at))


def spread(x, index, base, add=False, wide=False):
    out, index = torch.zeros_like(base, memory_format=torch.contiguous_format), index.contiguous()
    if len(x):
        index = torch.cat([index, index]).view(torch.int64) if wide else index
        spread_kernel[(len(x),)](x.contiguous(), index, out, add, num_warps=1)
    return out + base


@pytest.mark.parametrize(("bug", "shown"), [({}, "index: int64"), ({"add": True, "wide": True}, "index: int32")])
def test_indices_of_an_example_call_get_duplicates_and_another_dtype(bug, shown):
    call = verify.Call(torch.randn(30), torch.randperm(40)[:30], torch.randn(40))
    function = partial(spread, **bug)
    result = check(
        function, lambda x, index, base: base.index_add(0, index, x), like=call, examples=50, dtypes=["float32"]
    )
    assert result.verdict == "fail"
    assert shown in result.findings[0].example


def added_in_a_loop(x, index, base):
    out = base.clone()
    for value, place in zip(x, index.tolist(), strict=True):
        out[place] += value
    return out


@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize(
    ("reference", "verdict"),
    [
        (lambda x, index, base: base.scatter(0, index, x, reduce="add"), "fail"),
        (added_in_a_loop, "fail"),
        (lambda x, index, base: base + torch.zeros_like(base).scatter(0, index, x), "pass"),
    ],
)
def test_duplicates_are_drawn_if_their_order_means_nothing_to_the_reference(reference, verdict):
    call = verify.Call(torch.randn(30), torch.randperm(40)[:30], torch.randn(40))
    terms = {"examples": 50, "gradients": False, "dtypes": ["float32"]}
    assert check(spread, reference, like=call, **terms).verdict == verdict


@pytest.mark.parametrize("fixed", [False, True])
def test_the_ratio_of_two_sizes_of_an_example_call_varies(fixed):
    def grouped(x, bias):
        group = 4 if fixed else len(x) // max(len(bias), 1)
        return affine(x, bias[torch.arange(len(x), device=x.device) // max(group, 1)])

    def reference(x, bias):
        return x + bias.repeat_interleave(len(x) // len(bias))

    result = check(grouped, reference, like=verify.Call(torch.randn(12), torch.randn(3)), examples=50)
    assert result.verdict == ("fail" if fixed else "pass")
    assert not fixed or "x: float" in result.findings[0].example


def repeat_reference(x, counts):
    return x.repeat_interleave(counts)


def repeat(x, counts):
    return affine(x.repeat_interleave(counts))


def repeats_one_block(x, counts):
    return repeat(x, counts.clamp(max=32))


def test_counts_that_no_size_bounds_grow(tmp_path):
    call = verify.Call(torch.randn(3), torch.tensor([4, 1, 2]))
    assert check(repeat, repeat_reference, like=call, examples=50).passed
    finding = check(repeats_one_block, repeat_reference, like=call, examples=50, out=tmp_path).findings[0]
    assert (finding.severity, replay(finding).verdict) == ("fail", "fail")
    assert replay(finding, function=f"{__file__}:repeat").verdict == "pass"


def test_counts_stay_beside_a_number_that_may_repeat_them():
    def bounded(x, counts, longest):
        return affine(x.repeat_interleave(counts.clamp(max=longest)))

    call = verify.Call(torch.randn(3), torch.tensor([4, 1, 2]), 4)
    assert check(bounded, lambda x, counts, longest: x.repeat_interleave(counts), like=call, examples=50).passed


def test_a_list_of_axes_varies():
    def flip(x, dims):
        return affine(x.flip([axis for axis in dims if axis >= 0]))

    result = check(flip, lambda x, dims: x.flip(dims), like=verify.Call(torch.randn(3, 5), [1]), examples=50)
    assert (result.verdict, "= -1" in result.findings[0].example) == ("fail", True)


def test_equal_strides_are_made_unequal():
    def every(x, steps):
        return affine(x[:: steps[0], :: steps[0]])

    def reference(x, steps):
        return x[:: steps[0], :: steps[1]].clone()

    assert check(every, reference, like=verify.Call(torch.randn(7, 9), (2, 2)), examples=50).verdict == "fail"


def test_an_axis_of_length_one_grows_unless_it_is_a_broadcast():
    call = verify.Call(torch.randn(4, 6), torch.randn(6, 1))
    result = check(lambda x, w: affine(x @ w[:, :1]), lambda x, w: x @ w, like=call, examples=50, keep=["dtypes"])
    assert kinds(result) == {"wrong-shape"}
    call = verify.Call(torch.randn(3, 6), torch.randn(1, 6))
    result = check(
        lambda x, bias: affine(x, bias[0]), lambda x, bias: x + bias, like=call, examples=50, keep=["dtypes"]
    )
    assert result.passed


def test_an_axis_of_length_one_grows_in_two_operands_that_must_agree_in_it():
    def reference(x, scale):
        assert x.shape[:2] == scale.shape
        return x * scale[..., None]

    def first_scale(x, scale):
        return affine((x * scale[:, :1, None]).flatten()).view(x.shape)

    call = verify.Call(torch.randn(4, 1, 6), torch.randn(4, 1))
    (finding,) = check(first_scale, reference, like=call, examples=50, keep=["dtypes"], gradients=False).findings
    assert finding.severity == "fail" and "axis 1 of x and scale" in finding.own_call


@pytest.mark.parametrize(("block", "failures"), [(2**30, set()), (64, {"inaccurate"})])
def test_a_running_total_grows_like_counts(block, failures):
    def reference(cu_lens):
        return torch.tensor([at for n in cu_lens.diff().tolist() for at in range(n)], dtype=torch.float32)

    def places(cu_lens):
        return affine(reference(cu_lens).to(cu_lens.device) % block)

    call = verify.Call(torch.tensor([0, 4, 12, 16]))
    result = check(places, reference, like=call, examples=50, dims={"n": verify.Dim(max=9)})
    assert kinds(result) == failures, result


def test_a_broadcast_that_the_wrapper_offers_warns_if_it_is_wrong():
    def added(x, y, copies):
        y = y.expand(x.shape) if copies else y.expand(x.shape).T.reshape(x.shape) if y.shape != x.shape else y
        return affine(x.flatten(), y.flatten()).view(x.shape)

    right, wrong = (explore(partial(added, copies=x), torch.add, "m n, m n -> m n") for x in (True, False))
    assert (right.verdict, right.findings, wrong.verdict) == ("pass", [], "pass")
    assert "promise to broadcast" in warnings(wrong)[0].message


@triton.jit
def bucket_kernel(x_ptr, out_ptr, n):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, x // 104729 - ((x % 104729 == 0) & (x > 0)), at < n)


def test_multiples_of_what_the_kernel_takes_a_remainder_by_are_drawn():
    def bucket(x):
        out = x.new_empty(x.shape)
        bucket_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), out, len(x))
        return out

    result = explore(bucket, lambda x: x.div(104729, rounding_mode="trunc"), "n -> n", dtypes=["int32"])
    assert any(str(104729 * times) in result.findings[0].example for times in (1, 2))


@triton.jit
def clip_kernel(x_ptr, out_ptr, n, limit):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, tl.where(x > limit, limit, x), at < n)


def test_a_flag_is_flipped_and_meets_edge_values():
    def clip(x, bounded=False):
        out, limit = x.new_empty(x.shape), 1e3 if bounded else float("inf")
        clip_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), out, len(x), limit)
        return out

    result = explore(clip, lambda x, bounded=False: x.clamp(max=100 if bounded else torch.inf), "n -> n")
    assert (result.verdict, "bounded = True" in result.findings[0].example) == ("fail", True)


def test_a_number_takes_the_constant_that_the_wrapper_compares_it_with():
    def scaled(x, scale=1.0):
        return affine(x, scale=0.0 if scale == 13.5 else scale)

    assert "scale = 13.5" in explore(scaled, lambda x, scale=1.0: x * scale, "n -> n").findings[0].example
