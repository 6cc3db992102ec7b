"""How far off each element of a reduction may be, whatever order its terms are taken in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verify.oracle.budget.noise import finite
from verify.oracle.budget.replay_plan import Node, ReplayPlan
from verify.oracle.precisions import HALVES
from verify.oracle.tape import Step, as_list, substitute
from verify.oracle.tape.rules import OpKind, mixed_dims

_FP8_ACCUMULATOR = 2.0**-13  # Hopper's tensor cores keep this much of a sum of fp8 products


@dataclass
class Spread:
    amplitude: Tensor
    peak: Tensor | None = None  # the largest magnitude on the way to each element, in the worst order
    trough: Tensor | None = None  # and the smallest
    mixed: Tensor | bool = True  # whether an overflow on the way can end in NaN or in the other infinity


@dataclass
class Reduction:
    """A step with its operands' exact values."""

    plan: ReplayPlan
    node: Node
    args: list[Any]
    kwargs: dict[str, Any]

    def again(self, change: Callable[[Tensor], Tensor], position: int) -> Tensor:
        """The result at `position` if `change` is applied to each float operand."""
        args = substitute(self.args, Tensor, lambda x: change(x) if x.is_floating_point() else x)
        return as_list(self.node.step.compute(*args, **self.kwargs))[position]


def _linear(call: Reduction, y: Tensor, position: int) -> Spread:
    step, precision = call.node.step, call.node.precision
    total = finite(_magnitudes(call, y, position))
    count = 0 if call.plan.exact_sums else _term_count(call, y, position)
    noise = precision.noise
    if step.kind is OpKind.MATMUL and call.plan.fp8_inputs:
        noise = _FP8_ACCUMULATOR
    amplitude = finite(y.abs()).mul_(count / 32).add_(total * (1 + count**0.5 / 4)).mul_(noise)
    if call.plan.exact_sums:  # only the terms have errors, and those do not all lean one way
        independent = finite(call.again(torch.square, position).sqrt_()).mul_(4).add_(finite(y.abs()))
        amplitude = torch.minimum(total, independent).mul_(noise)
    elif step.kind is OpKind.SCATTER and step.dtype in HALVES:  # each atomic add rounds to the tensor's dtype
        amplitude += total * (count - 1) * (torch.finfo(step.dtype).eps / 6)
    elif call.node.only_counts and all(map(_is_whole, call.args)):
        amplitude *= total > 8 / precision.noise / 2  # whole numbers add up exactly while they fit
    if step.name != "sum":
        amplitude += (
            (total > 0) * (count if isinstance(count, Tensor) else y.real.new_full((), count)) * (precision.tiny / 2)
        )
    if not total.numel() or total.max() <= precision.huge:
        return Spread(amplitude)
    return Spread(amplitude, total, mixed=total > y.abs() * (1 + 2.0**-40))


def _magnitudes(call: Reduction, y: Tensor, position: int) -> Tensor:
    """The sum of the terms' magnitudes, for each element."""
    step, x = call.node.step, call.args[0]
    if step.name == "sum" and x.is_cuda:  # there, passes over memory are all the cost
        return torch.linalg.vector_norm(x, 1, mixed_dims(step.op, call.args, call.kwargs, x.dim()) or None).view(
            y.shape
        )
    return call.again(torch.abs, position).abs_()


def _term_count(call: Reduction, y: Tensor, position: int) -> Any:
    step: Step = call.node.step
    if step.name in ("mm", "bmm"):
        return call.args[0].shape[-1]
    ratio = call.args[0].numel() / max(y.numel(), 1)
    if step.name == "sum":
        return ratio
    if step.kind is OpKind.POOL:
        return 16 + max(ratio, 1 / (ratio or 1))
    return call.again(torch.ones_like, position)


def _is_whole(value: Any) -> bool:
    return not (isinstance(value, Tensor) and value.is_floating_point()) or torch.equal(value, value.round())


def _product(call: Reduction, y: Tensor, position: int) -> Spread:
    x = call.args[0]
    logs = finite(x.abs().log_())
    if call.node.step.name == "prod":
        count: Any = x.numel() / max(y.numel(), 1)
        peak = call.again(lambda _: logs.clamp(min=0).exp_(), position)
        trough = call.again(lambda _: logs.clamp(max=0).exp_(), position)
    else:  # a scan multiplies runs of neighbours
        dim = call.args[1]
        count, running = torch.ones_like(x).cumsum(dim), logs.cumsum(dim)
        peak = (running - running.cummin(dim).values.clamp(max=0)).cummax(dim).values.exp_()
        trough = (running - running.cummax(dim).values.clamp(min=0)).cummin(dim).values.exp_()
    count = 0 if call.plan.exact_sums else count
    amplitude = finite(y.abs()) * ((1 + count**0.5 / 4 + count / 8) * call.node.precision.noise)
    return Spread(amplitude, peak, trough, mixed=trough < call.node.precision.tiny)


def _fft(call: Reduction, y: Tensor, position: int) -> Spread:
    """Each butterfly stage adds noise of the size of the typical output, and a peak leaks into the other bins."""
    dims = list(call.args[1])
    size = finite(y.abs())
    if not size.numel():
        return Spread(size)
    count = math.prod(max(y.shape[dim], call.args[0].shape[dim]) for dim in dims)
    peak = size.amax(dims, keepdim=True)
    typical = finite((size / peak).square_().mean(dims, keepdim=True).sqrt_() * peak)
    amplitude = (peak + typical * math.log2(count) / 2) * call.node.precision.noise
    # Which outputs an infinite input turns into NaN depends on the algorithm, so it counts as an overflow in all.
    overflows = ~call.args[0].abs().amax(dims, keepdim=True).isfinite()
    amplitude += overflows * finite(call.args[0].abs()).sum(dims, keepdim=True) * call.node.precision.noise
    return Spread(amplitude.expand(y.shape), (peak * count).masked_fill_(overflows, math.inf).expand(y.shape))


def _opaque(call: Reduction, y: Tensor, position: int) -> Spread:
    count = max((ref.shape.numel() for ref in call.node.step.reads), default=1)
    size = finite(y.abs())
    largest = size.max() if size.numel() else size
    return Spread((largest * (1 + count**0.5 / 4) * call.node.precision.noise).expand(y.shape))


SPREADS: dict[OpKind, Callable[[Reduction, Tensor, int], Spread]] = {
    OpKind.SUM: _linear,
    OpKind.SCATTER: _linear,
    OpKind.MATMUL: _linear,
    OpKind.POOL: _linear,
    OpKind.PRODUCT: _product,
    OpKind.FFT: _fft,
    OpKind.OPAQUE: _opaque,
}
