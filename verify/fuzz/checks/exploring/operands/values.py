"""Values that the code singles out, or that the example call happens to lack."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from verify.device.steering import TooCostly
from verify.fuzz.checks.exploring import Answer, Idea, asked, tried
from verify.fuzz.checks.exploring.operands.ideas import answer_to, applied, arguments_of, integer_operands, is_near
from verify.fuzz.inputs.domain import argument_names, callable_of
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, INTEGERS, dtype_name
from verify.fuzz.inputs.example import Example
from verify.fuzz.inputs.integers import SUMMED_UP
from verify.fuzz.inputs.values import integer_range
from verify.fuzz.model.contract import Operand
from verify.fuzz.running.runs import Runs
from verify.reach.compared import Code

_PAST_HALF = 70_000  # float16 does not hold it, and int32 does not hold its square
_SMALL_INDEX = 16
_IGNORED = re.compile(r"ignored?_(index|idx|label|id)")
_SUMS = {"index_add", "scatter_add", "scatter_reduce", "embedding", "bincount"}
_GATHERS = {"index", "index_select", "gather"}
_OVERWRITES = {"index_put", "scatter", "index_copy", "copy"}  # with a duplicate, the order would decide


def other_values(runs: Runs, free: list[str], code: Code, plain: Answer) -> list[Idea]:
    return [
        *sentinels(runs),
        *_duplicates(runs, free, plain),
        *_constants(runs, free, code),
        *_larger(runs, free, plain),
    ]


def sentinels(runs: Runs) -> Iterator[Idea]:
    """Values outside an index's range that the reference tests for, such as a negative one for padding."""
    example = runs.example
    integers = integer_operands(runs, [name for name in example.arguments if name not in runs.contract.keep])
    if not integers or runs.contract.reference is None:
        return
    reference = callable_of(runs.contract.reference)
    code, call = Code(reference), example.call({})
    theirs = dict(zip(example.domain.positional, argument_names(reference), strict=False))
    known = _defaults_of(reference) | dict(zip(argument_names(reference), call.args, strict=False)) | call.kwargs
    known = {name: value for name, value in known.items() if type(value) is int}
    for name, operand in integers.items():
        tests = [(test, x) for test, x in code.comparisons(theirs.get(name, name), known) if type(x) is int]
        found = {x - (test in ("lt", "ge")) for test, x in tests if test not in ("key", "truth")}
        ignored = {x for key, x in known.items() if _IGNORED.fullmatch(key) and not code.ignores(key)}
        marks = ignored | {x for test, x in tests if test == "eq"}
        top = max(example.tensors[name].flatten().tolist(), default=0) if operand.max is None else operand.max
        limits = torch.iinfo(example.tensors[name].dtype)
        also = sorted(x for x in (found | ignored) - {*operand.also} if limits.min <= x < 0)
        also += sorted(x for x in marks - {*operand.also} if max(top, _SMALL_INDEX) < x <= limits.max)
        is_index = operand.below is not None or name in example.domain.given
        stated = runs.contract.operands.get(name, Operand())
        is_free = stated.min is None and (stated.max is None or max(also, default=0) < 0)
        if also and operand.offsets is None and operand.prepare is None and is_index and is_free:
            idea = {"departure": {"terms": {name: {"also": also}}}, "explored": f"with {also[-1]} in {name}"}
            yield from [idea] if tried(runs, idea) else []


def _defaults_of(function: object) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}  # type: ignore[arg-type]
    return {}


def _duplicates(runs: Runs, free: list[str], plain: Answer) -> Iterator[Idea]:
    """Declared indices repeat anyway. These are the ones that were unique only in the example call."""
    for name, operand in integer_operands(runs, free).items():
        idea: Idea = {"departure": {"terms": {name: {"unique": False}}}, "explored": f"with duplicates in {name}"}
        if operand.unique and not runs.contract.operands.get(name, Operand()).unique and answer_to(runs, idea):
            overwrites = plain.ops & _OVERWRITES
            if (plain.ops & _SUMS and not overwrites) or _takes_any_order(runs, applied(runs.example, **idea), name):
                yield idea
            elif plain.ops & _GATHERS and not overwrites:
                yield idea | {"lenient": f"{name} may be meant as a permutation"}


def _takes_any_order(runs: Runs, example: Example, name: str) -> bool:
    """Whether the reference combines what equal indices bring with them, however it is written."""
    own = example.domain.axes(name)

    def reversed_in(*names: str) -> list[torch.Tensor]:
        along = {x: [at for at, axis in enumerate(example.domain.axes(x)) if axis in own] for x in names}
        answer = asked(runs, example.with_data({x: example.tensors[x].flip(axes) for x, axes in along.items() if axes}))
        return [each.double() for each in answer.results] if answer else []

    def alike(some: list[torch.Tensor], others: list[torch.Tensor]) -> bool:
        return bool(some and others) and all(map(is_near, some, others))

    given = reversed_in()
    return alike(reversed_in(*example.tensors), given) and not alike(reversed_in(name), given)


def _constants(runs: Runs, free: list[str], code: Code) -> Iterator[Idea]:
    """Each with its neighbours, within what the operand allows, so these examples are no departure."""
    example, (compared, divisors) = runs.example, code.kernel_constants()
    given = _defaults_of(callable_of(runs.contract.function)) | arguments_of(example)
    # A threshold that is passed in. Where a dtype rounds it, either side of it is right.
    compared |= {x for x in given.values() if type(x) is float and torch.tensor(x).bfloat16().item() == x}
    marks = {each for each in compared if abs(each) not in (0, 1) and abs(each) < 2**31}
    planted, low, high = {}, 0.0, 0.0
    for name in free:
        operand, dtype = example.domain.operands[name], example.arguments[name].raw.dtype
        if example.domain.is_kept(name) or operand.unique or (operand.below, operand.offsets) != (None, None):
            continue
        if dtype_name(dtype) in INTEGERS:
            low, high = integer_range(dtype_name(dtype), operand, None)
            centres = {*map(int, marks), *(each * times for each in divisors for times in (-1, 1, 2))}
            values = [each + step for each in centres for step in (-1, 0, 1)]
        elif dtype_name(dtype) in DIFFERENTIABLE:
            low = -torch.finfo(dtype).max if operand.min is None else operand.min
            high = torch.finfo(dtype).max if operand.max is None else operand.max
            near = [sign * x * (1 + step / 64) for x in marks for sign in (-1, 1) for step in (-1, 0, 1)]
            values = torch.tensor(near).to(dtype).tolist()
        else:
            continue
        if allowed := sorted({each for each in values if low <= each <= high}):
            planted[name] = allowed
    if planted:
        yield {"planted": planted}


def unbounded(runs: Runs, free: list[str]) -> Iterator[str]:
    """The integers that only their sample bounds. A tensor that the reference does not read may be a table for them."""
    example = runs.example

    def is_read(name: str) -> bool:
        data = example.tensors[name]
        before, after = (asked(runs, example.with_data({name: (data.double() + x).to(data.dtype)})) for x in (0, 1))
        return before is None or after is None or not all(map(torch.equal, after.results, before.results))

    for name, operand in integer_operands(runs, free).items():
        data = example.tensors[name]
        has_role = (operand.below, operand.offsets) != (None, None) or operand.prepare not in (None, SUMMED_UP)
        has_role |= name in runs.contract.operands
        if has_role or name not in example.domain.given or data.itemsize < 4 or not data.numel():
            continue
        if data.min() >= 0 and 0 < data.max() < 2**16 and all(is_read(x) for x in example.arguments if x != name):
            yield name


def multiplied(example: Example, name: str, factor: int) -> Idea:
    departure = {"terms": {name: {"min": 0, "max": int(example.tensors[name].max()) * factor}}}
    return {"departure": departure, "times": {name: factor}, "explored": f"with {name} {factor} times as large"}


def _larger(runs: Runs, free: list[str], plain: Answer) -> Iterator[Idea]:
    """Integers that the reference computes with, such as positions. If the function faults, it indexes with them."""
    example, shapes = runs.example, [x.shape for x in plain.results]
    for name in unbounded(runs, free):
        factor, answers = _PAST_HALF // int(example.tensors[name].max()) + 1 | 1, [plain]
        for each in (3, factor + 2, factor):
            answer = answer_to(runs, idea := multiplied(example, name, each))
            if not (answer and answer.is_finite and [x.shape for x in answer.results] == shapes):
                break
            if answer.steps > plain.steps or all(map(torch.equal, answer.results, answers[-1].results)):
                break
            answers.append(answer)
        else:
            with suppress(TooCostly):
                error = runs.run(applied(example, **idea), thrifty=True).error
                yield from [idea] * (error is None)
