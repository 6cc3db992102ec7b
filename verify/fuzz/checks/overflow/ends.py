"""A call too large to run whole, on memory that is untouched but for the two ends of each tensor.

Programs run from both ends of the grid for a few seconds. That shows a refused launch, a wild access, an end of the
result that no program writes, and ends that are plainly wrong. Accuracy is left to smaller examples.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from verify.base.memory import memory_capped
from verify.base.nested import leaves
from verify.base.work import WORK_PER_SECOND
from verify.compat.torch_schemas import without_op_watchers
from verify.device import LaunchStopped, launch_reports, launch_settings
from verify.device.faults import DeviceFault
from verify.device.launches import LaunchCall, describe, intercept_launches
from verify.device.steering import Launching, Steering
from verify.errors import is_harness_error
from verify.fuzz.checks.overflow.growing import huge_operands
from verify.fuzz.checks.overflow.wraps import LARGE, Guard, WouldTouch, ends_of, is_wrap
from verify.fuzz.inputs.calling import call_on, flat_results
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, bits, dtype_name
from verify.fuzz.inputs.example import Example
from verify.fuzz.inputs.modules import FUNCTION, REFERENCE
from verify.fuzz.inputs.values import Fill, make_values
from verify.fuzz.model.kinds import Kind, Severity
from verify.fuzz.running.execution import output_name, surroundings
from verify.fuzz.running.problems import Problem, problem_from, summary
from verify.fuzz.running.reference import problem_of
from verify.fuzz.running.remarks import Remark
from verify.fuzz.running.runs import Setup
from verify.oracle.judgement import Ruling
from verify.oracle.oracle import Oracle
from verify.oracle.tolerance import Close
from verify.results.verdicts import Omitted

COVERS = "the ends of a call too large to run whole"
_END = 2**23  # elements; more than one of the oracle's slices
_WORK, _WORK_A_STEP = 4 * WORK_PER_SECOND, WORK_PER_SECOND // 2
_MOST_BYTES, _ORACLES_BYTES = 2**29 + 2**28, 2**31
_MOST_LAUNCHES, _MOST_A_STEP, _FEW_PROGRAMS = 48, 2048, 16
_ROUGHLY = 2**-4


def ends(tensor: Tensor) -> list[Tensor]:
    """Flat views of a contiguous tensor."""
    flat = tensor.detach().view(-1)
    return [flat[:_END], flat[-_END:]] if len(flat) > 2 * _END else [flat]


def beyond_memory(setup: Setup, small: Example, sizes: dict[str, int]) -> Iterator[Remark]:
    """The example, grown to these sizes."""
    contract, domain = setup.contract, small.domain
    label = ", ".join(f"{name} = {size:,}" for name, size in sizes.items())
    if sizes != small.sizes and any(map(domain.depends_on_sizes, domain.params)):
        yield Omitted.SIZES(f"{label} was not tried, since a parameter depends on the sizes")
        return
    example = replace(small, sizes=sizes, aliases={})
    operands = [domain.operands[name] for name in example.arguments]

    def inputs() -> list[Tensor]:
        tensors = [tensor for _, tensor in huge_operands(example, sizes)]
        for at, (tensor, operand) in enumerate(zip(tensors, operands, strict=True)):
            for end in ends(tensor) if dtype_name(tensor.dtype) in DIFFERENTIABLE and not operand.prepare else ():
                end.copy_(
                    make_values(
                        Fill(seed=at + int(end.storage_offset())), end.shape, dtype_name(end.dtype), operand, None
                    )
                )
        return tensors

    def results(function: Any, role: str, *tensors: Tensor) -> list[Any]:
        named = dict(zip(example.arguments, tensors, strict=True))
        return flat_results(call_on(function, role, example, named), example, named)

    valid = contract.reference and not (contract.previous_is_reference or contract.random or contract.accept)
    valid = valid and not any(x.prepare for x in operands)
    reference = partial(results, contract.reference, REFERENCE) if valid else None
    setup.in_function(True)
    with setup.cpu_device(), surroundings(example):
        remarks = list(at_the_ends(partial(results, contract.function, FUNCTION), reference, inputs, label))
    setup.in_function(False)
    yield from remarks


def at_the_ends(
    function: Callable[..., Any], reference: Callable[..., Any] | None, inputs: Callable[[], Sequence[Any]], label: str
) -> Iterator[Remark]:
    """The CPU device must be active. `inputs` makes the same arguments anew each time; `label` names their sizes."""
    walk = _Walk()
    guard, steering = Guard(walk.poison), Steering(Launching(specialised=True), _WORK / WORK_PER_SECOND)
    try:
        given = inputs()
        with torch.no_grad(), steering.applied(), intercept_launches(walk.launch), guard.active():
            outputs = list(leaves(function(*given)))
    except (Exception, WouldTouch) as error:
        if is_harness_error(error):
            raise
        # After a launch that was cut short, or an op that was only pretended, values may be what no real call has.
        if isinstance(error, Exception) and (_is_about_sizes(error) or not (walk.cut or guard.pretended)):
            problem = problem_from(error, False)
            if problem.deliberate or problem.conclusive or problem.kind is Kind.LAUNCH_REFUSED:
                wraps = isinstance(error, DeviceFault) and is_wrap(error)
                yield _at(label, replace(problem, kind=Kind.INDEX_OVERFLOW) if wraps else problem)
                return
        yield Omitted.SIZES(f"the call at {label} could not be followed to its end: {summary(error)}")
        return
    floats = {at: x for at, x in enumerate(outputs) if torch.is_tensor(x) and x.is_floating_point() and x.numel()}
    floats = {at: x for at, x in floats.items() if x.is_contiguous() and not guard.pretended}
    judged = False
    for at, output in floats.items():
        name, unwritten = output_name(at, len(outputs)), _has_poison(output)
        if unwritten and not walk.cut and output.untyped_storage().data_ptr() in walk.poisoned:
            message = f"every program ran, and part of {name} still holds what torch.empty left in memory"
            yield _at(label, Problem(Kind.UNINITIALIZED, Severity.FAIL, message, subject=name))
            return
        if walk.overlap and _has_poison(output.view(-1)[-1:]):
            message = f"at {label}, several programs write the same elements, and none that ran wrote the end of {name}"
            yield Omitted.UNJUDGED(message)
            return
        if reference and not unwritten and walk.vouches_for(output):
            with suppress(Exception), memory_capped(_ORACLES_BYTES + sum(x.nbytes for x in leaves(given, Tensor))):
                if wrong := _plainly_wrong(Oracle(reference, inputs(), slices=2), at, output, name):
                    yield _at(label, wrong)
                    return
                judged = True
    yield from [COVERS] * bool(walk.launches)
    done = "only the two ends of the result were judged, and roughly" if judged else "no value was judged"
    yield Omitted.SIZES(f"at {label}, {walk.run:,} of {walk.total:,} programs ran on untouched memory; {done}")


def _is_about_sizes(error: Exception) -> bool:
    return isinstance(error, DeviceFault) and (error.kind == Kind.LAUNCH_REFUSED or is_wrap(error))


def _at(label: str, problem: Problem) -> Problem:
    return replace(
        problem, shown=f"{label}, contiguous", conclusive=problem.kind is not Kind.EXCEPTION, shrinkable=False
    )


def _has_poison(tensor: Tensor) -> bool:
    return any(bool((bits(end) == (-1 if end.itemsize > 1 else 0xFF)).any()) for end in ends(tensor))


def _as_array(flat: Tensor) -> np.ndarray:
    """Its bytes, which the guard would keep `numpy()` from giving."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * flat.nbytes).from_address(flat.data_ptr()))


def _plainly_wrong(oracle: Oracle, at: int, output: Tensor, name: str) -> Problem | None:
    """Raises LookupError if the oracle's slices reach past the ends, where no program need have run."""
    largest = max(float(end.float().nan_to_num(0, 0, 0).abs().max()) for end in ends(output))
    judgement = oracle.judge(output, at, tolerance=Close(_ROUGHLY, _ROUGHLY * largest), measures=False)
    place = np.ravel_multi_index(judgement.index, output.shape) if judgement.index else 0
    if oracle.draws_random_numbers or judgement.verdict is Ruling.UNCHECKED or _END <= place < output.numel() - _END:
        raise LookupError
    return problem_of(name, judgement) if judgement.verdict is Ruling.FAIL else None


class _Walk:
    """Runs each launch from both ends of its grid, until the results' ends are written or the allowance is spent."""

    def __init__(self) -> None:
        self.poisoned: dict[int, Tensor] = {}  # by the address of the storage
        self.launches = self.run = self.total = self._work = 0
        self.cut = False  # some program did not run
        self.overlap = False  # two programs wrote the same element of a large tensor
        self._plain = True  # no launch has a dot, atomics, or a program that was stopped half way
        self._most_bytes = psutil.Process().memory_info().rss + _MOST_BYTES

    def poison(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.is_contiguous() and tensor.numel():  # an integer might be an index
            self.poisoned[tensor.untyped_storage().data_ptr()] = tensor
            for end in ends(tensor):
                end.view(torch.uint8).fill_(0xFF)

    def vouches_for(self, output: Tensor) -> bool:
        """Whether its ends are what a whole run would leave there, and cheap to judge."""
        lone = self.launches == 1 and output.untyped_storage().data_ptr() in self.poisoned
        return self._plain and output.numel() > LARGE and (lone or not self.cut)

    def launch(self, call: LaunchCall, proceed: Callable[[], None]) -> None:
        self.launches += 1
        if self.launches > _MOST_LAUNCHES:
            raise WouldTouch("the wrapper loops over the tensor")
        count, kernel, before = call.programs, describe(call.kernel), self.run
        self._plain &= not (kernel.dots or kernel.atomics)
        self.total += count
        if not count:
            return proceed()
        # Programs that a faulty grouping sends to one tile lie a power of two apart.
        spread = {*ends_of(call.grid), 0, *(2**power for power in range(int(math.log2(count))))}
        spread = set(range(count)) if count < _FEW_PROGRAMS else {x for x in spread if 0 <= x < count}
        limit = _WORK_A_STEP // 64 if count < _FEW_PROGRAMS else _WORK_A_STEP  # one of few may write gigabytes
        low, high, step = 0, count, 8
        try:
            with nullcontext() if kernel.atomics else self._first_apart(partial(self._some, [0], proceed, limit)):
                self._some(
                    sorted(spread - {0} if not kernel.atomics else spread),
                    proceed,
                    limit,
                    races=not (self.cut or kernel.atomics),
                )
            while low < high and self._goes_on():
                inner = min(low + step, high), max(high - step, min(low + step, high))
                chosen = [x for x in (*range(low, inner[0]), *range(inner[1], high)) if x not in spread]
                self._some(chosen, proceed, limit)
                (low, high), step = inner, min(2 * step, _MOST_A_STEP)
        except LaunchStopped:
            self._plain = False
        self.cut |= self.run - before < count

    def _some(self, programs: list[int], proceed: Callable[[], None], limit: int, races: bool = False) -> None:
        with launch_settings(programs=lambda _: programs, checks=races, work_limit=limit), launch_reports() as reports:
            proceed()
        self.run, self._work = self.run + len(programs), self._work + sum(each.work for each in reports)

    @contextmanager
    def _first_apart(self, run_first: Callable[[], None]) -> Iterator[None]:
        """What the first program wrote is poisoned again during the block, to see if another writes it too."""
        with without_op_watchers():
            large = [each for each in self.poisoned.values() if each.numel() > LARGE]
            parts = [_as_array(end) for each in large for end in ends(each)]
        before = [part.copy() for part in parts]
        run_first()
        places = [np.flatnonzero((old == 0xFF) & (part != 0xFF)) for part, old in zip(parts, before, strict=True)]
        written = [part[at] for part, at in zip(parts, places, strict=True)]
        for part, at in zip(parts, places, strict=True):
            part[at] = 0xFF
        try:
            yield
        finally:
            for part, at, values in zip(parts, places, written, strict=True):
                self.overlap |= bool((part[at] != 0xFF).any())
                part[at] = values

    def _goes_on(self) -> bool:
        with without_op_watchers():
            large = [each for each in self.poisoned.values() if each.numel() > 2 * _END]
            written = bool(large) and not any(map(_has_poison, large))
        return not written and self._work < _WORK and psutil.Process().memory_info().rss < self._most_bytes
