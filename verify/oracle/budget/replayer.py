"""Runs a plan in float64: once cleanly, for the truth, and then with the noise of any sample.

Where a reference uses one rounded value twice, its error can cancel, as that of a score does in softmax's derivative.
A kernel that computes the value again, or gets at it another way, has no such luck. So there are crossed replays: two
run in step, and each use of such a value may take it from the other one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from verify.oracle.budget.exponents import Exponents, is_exponential
from verify.oracle.budget.noise import SAMPLES, Sample, finite, flush
from verify.oracle.budget.reductions import SPREADS, Reduction, Spread
from verify.oracle.budget.replay_plan import Node, ReplayPlan
from verify.oracle.budget.ties import break_ties, final_sort, in_torch_order, leaves_ties_open
from verify.oracle.devices import is_device_trouble
from verify.oracle.precisions import DOUBLE, HALVES, SINGLE, holds, is_float, is_fp8, stored, unpacked, wide
from verify.oracle.tape import Ref, Slot, SlotMemory, as_list, substitute
from verify.oracle.tape.rules import EXACT_KINDS, POINTWISE_KINDS, OpKind

Args = list[Any]
Kwargs = dict[str, Any]
Watch = Callable[[Node, Args, Kwargs, list[Any]], None]

# The ends of a function's domain. An operand that lies inside is not pushed out, and one on an end stays there.
_DOMAINS = {
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1.0, 1.0)),
    "acosh": (1.0, torch.inf),
    "log1p": (-1.0, torch.inf),
    "special_ndtri": (0.0, 1.0),
}
# gelu is defined by `1 + erf` or `1 + tanh`, which cancels in its tail.
_CANCELS_BY_DEFINITION = {(op, part) for op in ("gelu", "gelu_backward") for part in ("erfc", "sigmoid")}


@contextmanager
def replay_errors() -> Iterator[list[Exception]]:
    """Catches and lists an error of the reference. One of the device passes through, or it would change a verdict."""
    caught: list[Exception] = []
    try:
        yield caught
    except (RuntimeError, IndexError, ValueError) as error:
        if is_device_trouble(error):
            raise
        caught.append(error.with_traceback(None))


def in_own_dtypes(plan: ReplayPlan) -> Tensor:
    """The result with each step rounded as the reference rounds it, which stands in for torch's own."""

    def load(slot: Slot) -> Tensor:
        assert slot.constant is not None
        return unpacked(slot.constant)

    memory = SlotMemory(load)
    for node in plan.nodes:
        step = node.step
        args, kwargs = step.arguments(memory.read)
        if step.kind is OpKind.BITCAST:
            args = [args[0].clone().view(stored(step.dtype))]
        elif step.kind is OpKind.MATMUL and step.dtype in HALVES:  # a CPU multiplies these very slowly
            args = substitute(args, Tensor, Tensor.float)
        for ref, value in zip(step.writes, as_list(step.op(*args, **kwargs)) if step.op else args, strict=True):
            if ref is not None:
                memory.write(step, ref, _as(value, stored(ref.dtype)))
        memory.release(node.release)
    return memory.read(plan.result)


class Replay:
    """`truth` is the plan's result without noise. `floor`, if known, multiplies to its last rounding's amplitude."""

    def __init__(self, plan: ReplayPlan) -> None:
        self._plan = plan
        self._exact = plan.is_exact
        self._last = plan.last_arithmetic()
        self._sort = final_sort(plan)
        self._sort_keys: Tensor | None = None
        self._constants: dict[Slot, Tensor] = {}
        self._spreads: dict[tuple[Node, int], Spread] = {}
        self.exponents = Exponents()
        self.floor: tuple[Tensor, float] | None = None
        self.truth = self.run(None)

    def run(self, sample: Sample | None, watch: Watch | None = None) -> Tensor:
        """`watch` is shown each step with its operands and its results."""
        memory = SlotMemory(partial(self._load, sample=sample))
        other_scalars = sample is not None and sample.odd and self._plan.precision is SINGLE
        for node in self._plan.nodes:
            self._advance(node, memory, *node.step.arguments(memory.read, other_scalars), sample, watch)
        return memory.read(self._plan.result)

    def run_crossed(self, pair: int, pushes: bool = False) -> list[Tensor]:
        """In the first pair the uses of a value take turns between the two replays. In the others a coin decides."""
        samples = [
            Sample(2 * SAMPLES + pair + lane * SAMPLES, in_range=True, crossed=True, pushes=pushes) for lane in (0, 1)
        ]
        memories = [SlotMemory(partial(self._load, sample=sample)) for sample in samples]
        coin = Random(pair)
        sides = {read: coin.getrandbits(1) if pair else number % 2 for read, number in self._plan.reuses.items()}

        def read(node: Node, lane: int, ref: Ref) -> Tensor:
            return memories[lane ^ sides.get((node, ref.slot), 0)].read(ref)

        for node in self._plan.nodes:
            calls = [node.step.arguments(partial(read, node, lane)) for lane in (0, 1)]
            for memory, call, sample in zip(memories, calls, samples, strict=True):
                self._advance(node, memory, *call, sample)
        return [memory.read(self._plan.result) for memory in memories]

    def _advance(
        self,
        node: Node,
        memory: SlotMemory,
        args: Args,
        kwargs: Kwargs,
        sample: Sample | None,
        watch: Watch | None = None,
    ) -> None:
        results = self.perform(node, list(args), kwargs, sample)
        if watch is not None:
            watch(node, args, kwargs, results)
        for ref, value in zip(node.step.writes, results, strict=True):
            if ref is not None:
                memory.write(node.step, ref, _as(value, wide(ref.dtype)))
        memory.release(node.release)

    def perform(self, node: Node, args: Args, kwargs: Kwargs, sample: Sample | None = None) -> list[Any]:
        step = node.step
        if step.kind is OpKind.CAST:
            return [self._cast(node, args[0], sample)]
        if step.kind is OpKind.BITCAST:
            return [args[0].to(stored(step.reads[0].dtype), copy=True).view(stored(step.dtype))]
        if step.kind not in EXACT_KINDS:
            return self._arithmetic(node, args, kwargs, sample)
        if node is self._sort:
            self._sort_keys = args[0].clone() if self._sort_keys is None else self._sort_keys
        elif sample is not None and leaves_ties_open(step):
            return break_ties(step, args, kwargs, sample)
        return as_list(step.op(*args, **kwargs))

    def settle_ties(self, actual: Tensor) -> Tensor:
        if self._sort is None or self._sort_keys is None:
            return actual
        return in_torch_order(self._plan, self._sort, self._sort_keys, self.truth, actual)

    def _load(self, slot: Slot, sample: Sample | None) -> Tensor:
        assert slot.constant is not None
        if slot not in self._constants:
            self._constants[slot] = _as(slot.constant, wide(slot.dtype))
        flushes = sample is not None and sample.flushes_inputs and not self._plan.only_moves
        return flush(self._constants[slot], self._plan.precision) if flushes else self._constants[slot]

    def _cast(self, node: Node, x: Tensor, sample: Sample | None) -> Tensor:
        source, target = node.step.reads[0].dtype, node.step.dtype
        if source == target:
            return x
        if source.is_complex and not target.is_complex and target != torch.bool:
            x = x.real
        if not is_float(target):
            return _to_integer(x, target, saturate=bool(sample and sample.odd))
        if self._exact or (is_fp8(target) and node.intermediate):  # quantising is the point, not an accident
            return _to_float(x, target, saturate=bool(sample and sample.odd))
        y = _as(x, wide(target))
        if sample is None or not node.intermediate or holds(target, source) or target.is_complex:
            return y
        if target in HALVES:
            return _hold(node, y, sample)
        if node.precision is DOUBLE:
            return y
        y = torch.where(y.float() == y, y, sample.scale(y, SINGLE.noise))
        return _hold(node, y, sample)

    def _arithmetic(self, node: Node, args: Args, kwargs: Kwargs, sample: Sample | None) -> list[Any]:
        step = node.step
        if step.kind in POINTWISE_KINDS or step.kind in (OpKind.SUM, OpKind.PRODUCT):
            args = [_as(arg, torch.float64) if isinstance(arg, Tensor) else arg for arg in args]
        if step.kind is OpKind.FUNCTION and is_exponential(node):
            if sample is None:
                self.exponents.note_exact(node, args[0])
            elif sample.pushes_exponents:
                args[0] = self.exponents.pushed(node, args[0])
            elif not (sample.first or sample.crossed):
                self.exponents.note_sample(node, args[0])
        if sample is not None:
            args = self._disturb_operands(node, args, sample)
        results = as_list(step.compute(*args, **kwargs))
        for position, y in enumerate(results):
            if step.writes[position] is None or not is_float(y.dtype):
                continue
            y = _as(y, wide(y.dtype))
            if sample is None:
                self._measure(node, args, kwargs, y, position)
                continue
            spread = self._spreads.get((node, position))
            y = _spread_noise(node, spread, y, sample) if spread else _pointwise_noise(node, args, y, sample)
            results[position] = _hold(node, y, sample)
        return results

    def _measure(self, node: Node, args: Args, kwargs: Kwargs, y: Tensor, position: int) -> None:
        kind = node.step.kind
        if kind in SPREADS and (node, position) not in self._spreads:
            call = Reduction(self._plan, node, args, kwargs)
            self._spreads[node, position] = SPREADS[kind](call, y, position)
        if node is self._last and position == 0:
            if kind in SPREADS:
                self.floor = self._spreads[node, position].amplitude, 1.0
            else:
                size = _add_amplitude(args, y) if kind is OpKind.ADD else finite(y.abs())
                self.floor = size, node.precision.noise

    def _disturb_operands(self, node: Node, args: Args, sample: Sample) -> Args:
        step, noise = node.step, node.precision.noise
        if sample.flushes_operands:
            args = substitute(args, Tensor, lambda x: flush(x, node.precision))
        if step.kind is OpKind.FUNCTION:
            at = 0 if isinstance(args[0], Tensor) else 1
            args[at] = _within_domain(step.name, args[at], sample.scale(args[at], noise))
        elif step.kind is OpKind.OPAQUE:
            args = substitute(args, Tensor, lambda x: sample.scale(x, noise) if is_float(x.dtype) else x)
        elif step.kind is OpKind.MATMUL:
            for at, half in enumerate(node.operands_round_to):
                args[at] = sample.round_to_half(args[at], half) if half else args[at]
            if (self._plan.tf32 or sample.tf32) and node.precision is SINGLE:
                args = substitute(args, Tensor, sample.round_to_tf32)
        return args


def _hold(node: Node, y: Tensor, sample: Sample) -> Tensor:
    """What holding a result in a register does to it."""
    if node.rounds_to is not None:
        y = sample.round_to_half(y, node.rounds_to)
    spared = sample.overflows_late and node.step.kind in (OpKind.ADD, OpKind.SUM)  # as in a running mean
    if sample.limits_range and node.intermediate and not spared:
        y = sample.limit(
            y, _largest(node, sample), positive_only=node.exponent and not y.is_complex(), mixed=node.mixed
        )
    return flush(y, node.precision) if sample.flushes_results else y


def _largest(node: Node, sample: Sample) -> float:
    if node.rounds_to is torch.float16:
        return torch.finfo(torch.float16).max
    # A mask of the lowest float32 is no overflow, and stays none when a term is added to it.
    return node.precision.huge * (2.001 if sample.overflows_late or node.step.kind in (OpKind.ADD, OpKind.CAST) else 1)


def _pointwise_noise(node: Node, args: Args, y: Tensor, sample: Sample) -> Tensor:
    step, noise = node.step, node.precision.noise
    out = None if node.only_decides else y  # fresh memory costs more than the arithmetic
    if step.kind is OpKind.ADD:
        noisy = sample.shake(y, _add_amplitude(args, y), noise, out)
    elif step.name == "pow" and step.kind is OpKind.FUNCTION and (isinstance(args[1], Tensor) or args[1] * 2 % 1):
        noisy = sample.shake(y, finite(y.abs() * (1 + y.abs().log_().abs_())), noise)  # computed as exp(b * log(a))
    else:
        noisy = sample.scale(y, noise, out)
    if (step.inside, step.name) in _CANCELS_BY_DEFINITION or (node.cancels and sample.lenient):
        noisy = sample.shake(noisy, y.new_ones(()), noise, noisy)
    if node.only_decides and step.name in ("add", "sub", "mul", "div"):
        return torch.where(_is_exact(node, args, y), y, noisy)
    return noisy


def _is_exact(node: Node, args: Args, y: Tensor) -> Tensor:
    """Where IEEE arithmetic has no rounding to do. A tie that arises there is a true tie, with one right answer."""
    operands = [torch.as_tensor(arg, dtype=torch.float64, device=y.device) for arg in args[:2]]
    exact = y.float() == y
    for operand in operands:
        exact &= operand.float() == operand
    if node.step.kind is OpKind.ADD:  # float64 can lose a tiny term too
        a, b = operands[0], operands[1] * (1 if node.step.name == "add" else -1)
        exact &= (y - a == b) & (y - b == a)
    elif node.step.name == "div":  # a GPU multiplies by the reciprocal
        exact &= torch.frexp(operands[1]).mantissa.abs() == 0.5
    return exact


def _add_amplitude(args: Args, y: Tensor) -> Tensor:
    """A kernel may distribute a later factor over the two terms, so their size counts even if they cancel."""
    first = args[0]
    return finite(y.abs().clamp_(min=first.abs() if isinstance(first, Tensor) else abs(first)))


def _spread_noise(node: Node, spread: Spread, y: Tensor, sample: Sample) -> Tensor:
    y = sample.shake(y, spread.amplitude)
    if sample.limits_range and not sample.overflows_late and spread.peak is not None:
        y = torch.where(spread.peak > node.precision.huge, sample.overflowed(y, spread.mixed), y)
    if sample.flushes_results and spread.trough is not None:
        y = y * (spread.trough >= node.precision.tiny)
    return y


def _within_domain(name: str, operand: Tensor, shaken: Tensor) -> Tensor:
    if name not in _DOMAINS:
        return shaken
    low, high = _DOMAINS[name]
    return torch.where((operand > low) & (operand < high), shaken.clamp(low, high), operand)


def _to_integer(x: Tensor, target: torch.dtype, saturate: bool) -> Tensor:
    """A float that does not fit is undefined in torch, and saturates on a GPU."""
    if not saturate or target == torch.bool or not x.is_floating_point():
        return x.to(target)
    info = torch.iinfo(target)
    return x.nan_to_num(0.0).clamp_(info.min, info.max - (info.max >> 53)).to(target)


def _to_float(x: Tensor, target: torch.dtype, saturate: bool) -> Tensor:
    """A GPU's casts to fp8 saturate. Whether torch's do depends on the format and the version."""
    if saturate and is_fp8(target):
        x = x.double().clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return x.to(target)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else unpacked(tensor).to(dtype)
