"""Which elements of a result are ill-posed, and for which the reference has no value at all."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from verify.oracle.budget import elements
from verify.oracle.budget.noise import RANGE_SAMPLES, Sample
from verify.oracle.budget.replay_plan import Node, ReplayPlan, make_plan
from verify.oracle.budget.replayer import Replay
from verify.oracle.judgement import Standard
from verify.oracle.posedness.dependence import Source, dependents
from verify.oracle.precisions import DOUBLE, SINGLE, is_double, is_float, is_huge, is_mask, wide
from verify.oracle.tape import Slot
from verify.oracle.tape.rules import COMPARISONS, INFINITY_TESTS, NAN_TESTS, ORDERINGS, OpKind


class Odd(Enum):
    """The inputs on which correct kernels differ from torch."""

    NAN = auto()
    INFINITY = auto()
    MASK = auto()  # minus infinity, or a huge value that stands for it, where it serves to leave a term out
    HUGE = auto()
    SUBNORMAL = auto()


class Posedness:
    """Each answer is a flat mask over the result, which has `size` elements."""

    def __init__(self, plan: ReplayPlan, replay: Replay, size: int) -> None:
        self._plan, self._replay = plan, replay
        self._nothing = replay.truth.new_zeros(size, dtype=torch.bool)
        self._traced: dict[Odd, Tensor] = {}
        self.odd: dict[Odd, dict[Slot, Tensor]] = {}  # where the inputs hold each kind
        # A reference that compares with minus infinity, as attention does for a row that is masked whole, expects it.
        masks = plan.is_exact or any(
            node.step.kind is OpKind.DECIDE and -torch.inf in node.step.args for node in plan.nodes
        )
        for slot in () if plan.only_moves else plan.inputs:
            if slot.constant is not None and is_float(slot.dtype):
                for kind, where in _odd_elements(slot.constant, masks or slot in plan.masks).items():
                    if where.any():
                        self.odd.setdefault(kind, {})[slot] = where

    def depends_on(self, *kinds: Odd) -> Tensor:
        for kind in (self.odd.keys() & kinds) - self._traced.keys():
            self._traced[kind] = self._trace(self.odd[kind])
        return reduce(torch.logical_or, (self._traced[kind] for kind in kinds if kind in self.odd), self._nothing)

    def ill_posed(self, *kinds: Odd) -> Tensor:
        """The elements that these kinds of input make ill-posed; by default, any kind.

        A mask does so only where it makes the reference's result NaN. A huge value does not if nothing is computed.
        A reference that looks for NaN or infinities in its inputs has settled what becomes of them.
        """
        found = self._nothing
        for kind in (self.odd.keys() & (kinds or Odd)) - {Odd.SUBNORMAL}:
            if kind is Odd.HUGE and self._plan.is_exact:
                continue
            if kind is Odd.HUGE or not self._tests_inputs(NAN_TESTS if kind is Odd.NAN else INFINITY_TESTS):
                found = found | self.depends_on(kind) & (self._is_nan if kind is Odd.MASK else True)
        return found

    def from_ill_posed_results(self) -> Tensor:
        """The elements of a gradient that flow back from a result that is ill-posed, or overflows in the reference.

        A mask does not stop that, since a backward kernel multiplies by the masked probability, which is zero.
        """
        marked = {}
        for slot, result in self._plan.tape.incoming.items():
            if slot in self._plan.inputs and (count := result.shape.numel()):
                forward = make_plan(self._plan.tape, result, result.dtype, False, Standard())
                posedness = Posedness(forward, Replay(forward), 2 * count)  # room for complex numbers
                ill = posedness.ill_posed() | posedness._trace({}, _overflowed_operand)
                marked[slot] = ill.view(*result.shape, 2).any(-1)
        return self._fitted(dependents(self._plan, self._replay, marked, through_masks=True))

    def undefined(self) -> Tensor:
        """What comes from a NaN that is put in order or decides a gradient, or from a cast that has no result."""
        nodes = self._plan.nodes
        compares = bool(self._plan.incoming) and any(node.step.name in COMPARISONS for node in nodes)
        if not (compares or any(_casts_to_integer(node) or _orders(node) for node in nodes)):
            return self._nothing
        samples = (None, *(map(Sample, RANGE_SAMPLES) if self.odd.keys() & {Odd.HUGE, Odd.SUBNORMAL} else ()))
        source = partial(_undefined_operands, compares)
        return reduce(torch.logical_or, (self._trace({}, source, sample) for sample in samples))

    @cached_property
    def choices(self) -> Tensor | None:
        """The values of the inputs, if each element of the result is one of them."""
        plan = self._plan
        moves = (OpKind.CAST, OpKind.MOVE)
        steps = (node.step for node in plan.nodes)
        chooses = all(step.name in ORDERINGS or (step.kind in moves and step.name != "neg") for step in steps)
        if not chooses or not is_float(plan.result.dtype) or any(map(_casts_to_integer, plan.nodes)):
            return None
        values = [slot.constant for slot in plan.inputs if slot.constant is not None]
        return torch.cat([elements(each, True) for each in (*values, self._replay.truth)])

    def largest_ordinary_input(self) -> float:
        inputs = [x.constant for x in self._plan.inputs if x.constant is not None and is_float(x.dtype)]
        sizes = (elements(each, True).abs() for each in inputs)
        return max((float(x.where(x <= self._plan.precision.large, 0).max()) for x in sizes if len(x)), default=0.0)

    @cached_property
    def _is_nan(self) -> Tensor:
        return self._fitted(elements(self._replay.truth, True).isnan())

    def _trace(
        self, marked: Mapping[Slot, Tensor], source: Source | None = None, sample: Sample | None = None
    ) -> Tensor:
        return self._fitted(dependents(self._plan, self._replay, marked, source, sample))

    def _fitted(self, mask: Tensor) -> Tensor:
        return mask.repeat_interleave(len(self._nothing) // len(mask))  # a real result may be judged as a complex one

    def _tests_inputs(self, names: tuple[str, ...]) -> bool:
        return any(
            (
                step.name in names
                or (step.name in ("eq", "ne") and len({ref.slot for ref in step.reads}) < len(step.reads))
            )
            and step.inside in ("", "nansum")
            and not step.backward
            and not step.reads[0].grade
            for step in (node.step for node in self._plan.nodes)
        )


def _odd_elements(tensor: Tensor, may_mask: bool) -> dict[Odd, Tensor]:
    values = tensor if tensor.itemsize > 1 else tensor.to(wide(tensor.dtype))
    size = values.abs()
    size = size.float() if size.dtype == torch.float16 else size  # the limits do not fit in it
    tiny = (DOUBLE if is_double(tensor.dtype) else SINGLE).tiny / 2
    if not size.numel() or (size.max() <= SINGLE.large and (size.min() >= tiny or not size[size < tiny].any())):
        return {}
    huge, subnormal = is_huge(size, tensor.dtype), (size > 0) & (size < tiny)
    if values.is_complex():
        return {Odd.NAN: values.isnan(), Odd.INFINITY: values.isinf(), Odd.HUGE: huge, Odd.SUBNORMAL: subnormal}
    low = values.isneginf()
    if huge.any():  # among nothing but huge values a round one is an accident
        low |= huge & (is_mask(values) & ~huge.all() | (values == torch.finfo(tensor.dtype).min))
    return {
        Odd.NAN: values.isnan(),
        Odd.INFINITY: values.isposinf() | low & (not may_mask),
        Odd.MASK: low & may_mask,
        Odd.HUGE: huge & ~low,
        Odd.SUBNORMAL: subnormal,
    }


def _casts_to_integer(node: Node) -> bool:
    step = node.step
    return (
        step.kind is OpKind.CAST
        and is_float(step.reads[0].dtype)
        and not is_float(step.dtype)
        and step.dtype != torch.bool
    )


def _orders(node: Node) -> bool:
    step = node.step
    gives_indices = any(ref is not None and not is_float(ref.dtype) for ref in step.writes)
    return step.name in ORDERINGS and gives_indices and is_float(step.reads[0].dtype)


def _overflowed_operand(node: Node, args: list[Any]) -> Tensor | None:
    """A value of the reference's own making that float32 cannot hold. A few masks added together are none."""
    first = args[0] if args else None
    if node.step.inside or node.precision is DOUBLE or not (isinstance(first, Tensor) and first.is_floating_point()):
        return None
    return over if (over := first.isfinite() & (first.abs() > 16 * SINGLE.huge)).any() else None


def _undefined_operands(compares: bool, node: Node, args: list[Any]) -> Tensor | None:
    if compares and node.step.name in COMPARISONS:
        return reduce(torch.logical_or, (each.isnan() for each in args if isinstance(each, Tensor)))
    if _casts_to_integer(node):
        return ~args[0].isfinite()
    return args[0].isnan() if _orders(node) else None
