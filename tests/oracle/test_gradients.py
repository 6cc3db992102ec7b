"""Backward kernels in their customary forms, against references that are written out step by step."""

import pytest
import torch
import torch.nn.functional as F

from verify.oracle.judgement import Cause
from verify.oracle.oracle import Oracle


def written_out(x):
    numerators = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (numerators / numerators.sum(-1, keepdim=True)).to(x.dtype)


def unshifted(x):
    numerators = x.float().exp()
    return (numerators / numerators.sum(-1, keepdim=True)).to(x.dtype)


def softmax_backward(y, grad, share=1.0):
    stored, grad = y.float(), grad.float()
    return (stored * (grad - share * (stored * grad).sum(-1, keepdim=True))).to(y.dtype)


@pytest.mark.parametrize("reference", [written_out, unshifted])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [2, 12])
def test_a_softmax_gradient_may_come_from_the_stored_result(reference, dtype, columns):
    x, grad = torch.randn(2, 300, columns, generator=torch.Generator().manual_seed(0))
    x, grad = (3 * x).to(dtype), grad.to(dtype)
    oracle, y = Oracle(reference, [x], grad_outputs=[grad], wrt=[0]), x.softmax(-1)
    found = oracle.judge_gradient(softmax_backward(y, grad), 0)
    assert found.verdict == "pass", found.message
    slightly_off = 1 + 40 * torch.finfo(dtype).eps + 1e-4
    assert oracle.judge_gradient(softmax_backward(y, grad, slightly_off), 0).verdict == "fail"


def test_a_tail_may_vanish_only_where_the_reference_overflows():
    def verdict(x, grad):
        oracle = Oracle(
            lambda x: x / (1 + (-x).exp()), [torch.tensor([x])], grad_outputs=[torch.tensor([grad])], wrt=[0]
        )
        return oracle.judge_gradient(torch.zeros(1), 0).verdict

    assert (verdict(-95.0, 1e6), verdict(-40.0, 1e-4)) == ("pass", "fail")


def tied(dtype):
    """Values with many ties and zeros, weights, and an incoming gradient."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-1, 2, (6, 200), generator=generator).to(dtype)
    return x, *torch.randn(2, 6, 200, generator=generator).to(dtype)


def gradients(function, x, w, grad):
    leaves = [each.float().requires_grad_() for each in (x.clone(), w.clone())]
    y = function(*leaves)
    grad = grad.flatten()[: y.numel()].view(y.shape)
    return grad, [each.to(x.dtype) for each in torch.autograd.grad(y, leaves, grad.float(), materialize_grads=True)]


def judged(reference, kernel, x, w, grad):
    grad, theirs = gradients(kernel, x, w, grad)
    oracle = Oracle(reference, [x, w], grad_outputs=[grad], wrt=[0, 1])
    return [oracle.judge_gradient(each, at) for at, each in enumerate(theirs)]


def every_winner(x):
    return (x * (x == x.amax(-1, keepdim=True))).sum(-1)


CONVENTIONS = {
    "relu": (lambda x, w: x.relu() * w, lambda x, w: torch.where(x >= 0, x, 0) * w),
    "relu by halves": (lambda x, w: x.relu(), lambda x, w: (x + x.abs()) / 2),
    "relu of a sum": (lambda x, w: (x + 0 * w[0] + 1).relu(), lambda x, w: (x + 1).clamp(min=0)),
    "summed over kinks": (
        lambda x, w: (x + (w[0] - w[0].detach())).relu(),
        lambda x, w: (x + (w[0] - w[0].detach())).clamp(min=0),
    ),
    "abs": (lambda x, w: x.abs() * w, lambda x, w: torch.where(x < 0, -x, x) * w),
    "clamp": (lambda x, w: x.clamp(-1, 1), lambda x, w: F.hardtanh(x)),
    "maximum": (
        lambda x, w: torch.maximum(x, w.round() + w - w.detach()),
        lambda x, w: x.clamp(min=w.round() + w - w.detach()),
    ),
    "first of a tie": (lambda x, w: (x * w[0, 0]).amax(-1), lambda x, w: (x * w[0, 0]).max(-1).values),
    "last of a tie": (lambda x, w: x.max(-1).values, lambda x, w: x.flip(-1).max(-1).values),
    "middle of a tie": (lambda x, w: x.max(-1).values, lambda x, w: x.roll(77, -1).max(-1).values),
    "a shared tie": (lambda x, w: x.max(-1).values, lambda x, w: x.amax(-1)),
    "all of a tie": (lambda x, w: x.amax(-1), lambda x, w: every_winner(x)),
    "pooling": (lambda x, w: F.max_pool1d(x, 4), lambda x, w: x.view(6, -1, 4).amax(-1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONVENTIONS)
def test_another_convention_at_a_kink_does_not_fail(name, dtype):
    found = judged(*CONVENTIONS[name], *tied(dtype))
    assert {each.verdict for each in found} <= {"pass", "warn"}, [each.message for each in found]
    assert {each.cause for each in found} <= {None, Cause.KINK}


FAULTS = {
    "smooth at zero": (lambda x, w: F.silu(x), lambda x, w: F.silu(x) * (x != 0)),
    "beyond both sides": (lambda x, w: x.relu(), lambda x, w: x.relu() + 1.1 * x * (x == 0)),
    "beside the kink": (lambda x, w: x.relu(), lambda x, w: x.clamp(min=0) + 0.5 * x * (x < 0)),
    "a loser of the tie": (lambda x, w: x.amax(-1), lambda x, w: every_winner(x.abs())),
    "a forgotten mask": (lambda x, w: torch.where(x.detach() > 0, w, 0), lambda x, w: torch.where(x >= 0, w, 0)),
    "ties that cancel": (lambda x, w: written_out(x), lambda x, w: written_out(x) + 0.01 * x * (x == 1)),
    "beside an infinite gradient": (lambda x, w: (x + 1).sqrt(), lambda x, w: (x + 1.5).sqrt()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_ties_and_zeros_excuse_nothing_else(name):
    assert "fail" in [each.verdict for each in judged(*FAULTS[name], *tied(torch.float32))]


def test_a_gradient_that_torch_lacks_only_warns():
    x, w, grad = tied(torch.float32)
    found, _ = judged(lambda x, w: x.sqrt(), lambda x, w: x.clamp(min=0.5).sqrt(), x + 1, w, grad)
    assert (found.verdict, found.cause) == ("warn", Cause.NO_GRADIENT)


def test_a_nan_that_is_compared_leaves_only_its_own_gradients_open():
    x, w, grad = tied(torch.float32)
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    reference, kernel = (lambda x, w: (x @ w.T).relu()), (lambda x, w: torch.where(x @ w.T > 0, x @ w.T, 0))
    assert judged(reference, kernel, x, w, grad)[0].cause is Cause.UNDEFINED
    assert judged(reference, lambda x, w: kernel(x, w) * 1.01, x, w, grad)[0].verdict == "fail"


@pytest.mark.parametrize(
    ("reference", "verdicts"),
    [
        (lambda x: x**3 * ((x**3).square().mean(-1, keepdim=True) + 1).rsqrt(), ["warn", "fail", "fail"]),
        (lambda x: x.sigmoid(), ["fail"] * 3),
        (lambda x: F.softplus(x), ["fail"] * 3),
    ],
)
def test_a_gradient_may_be_nan_only_where_the_reference_itself_overflows(reference, verdicts):
    x = torch.tensor([[2e8], [0.5]])
    oracle = Oracle(reference, [x], grad_outputs=[torch.ones(2, 1)], wrt=[0])
    (right,) = torch.autograd.grad(reference(y := x.double().requires_grad_()).sum(), y)
    gradients = (right.float() + torch.tensor(each) for each in ([[torch.nan], [0]], [[0], [torch.nan]], [[7.0], [0]]))
    assert [oracle.judge_gradient(each, 0).verdict for each in gradients] == verdicts


def test_an_infinite_weight_spoils_only_the_gradients_of_the_results_that_it_spoils():
    def convolved(x, w):
        padded = F.pad(x, (0, 0, 1, 0))
        return padded[:-1] * w[0] + padded[1:] * w[1]

    x, w = torch.ones(1, 2), torch.tensor([[torch.inf, 3], [2, 2]])
    oracle = Oracle(convolved, [x, w], grad_outputs=[x], wrt=[0])
    gradients = ([torch.nan, 2], [2, torch.nan], [7.0, 2])
    assert [oracle.judge_gradient(torch.tensor([each]), 0).verdict for each in gradients] == ["warn", "fail", "fail"]


@pytest.mark.parametrize(
    ("reference", "short"),
    [
        (F.elu, lambda x: F.elu(x) + 1),
        (
            lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros(2), reduction="none"),
            lambda x: 1 - (-x).sigmoid(),
        ),
    ],
)
def test_a_tiny_derivative_may_come_from_a_difference_with_one(reference, short):
    x = torch.tensor([-20.0, -1.0])
    oracle = Oracle(reference, [x], grad_outputs=[torch.ones(2)], wrt=[0])
    assert [oracle.judge_gradient(short(x) + off, 0).verdict for off in (0, 1e-5)] == ["warn", "fail"]


def test_a_nan_result_may_spoil_the_gradients_of_masked_keys_but_not_of_another_head():
    def attention(q, k, v):
        scores = (q @ k.mT).masked_fill(torch.ones(3, 3, dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(-1) @ v

    q, k, v, grad = torch.randn(4, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    q[0, 0, 0] = torch.inf  # this query sees only the first key
    oracle = Oracle(attention, [q, k, v], grad_outputs=[grad], wrt=[1])
    (found,) = torch.autograd.grad(attention(q, k.requires_grad_(), v), k, grad)
    found[0] = torch.nan
    assert oracle.judge_gradient(found, 1).verdict == "warn"
    found[1, 2, 2] = torch.nan
    assert oracle.judge_gradient(found, 1).verdict == "fail"
