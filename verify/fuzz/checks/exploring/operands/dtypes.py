"""Operands in other dtypes than the example has."""

import re
from collections.abc import Iterator

import torch

from verify.fuzz.checks.exploring import Answer, Idea, tried
from verify.fuzz.checks.exploring.operands.ideas import answer_to, integer_operands
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE
from verify.fuzz.inputs.example import Example
from verify.fuzz.model.contract import DEFAULT_DTYPES, Operand
from verify.fuzz.running.runs import Runs

_MOST_MIXED = 3
_BEYOND = "kernels seldom promise a dtype beyond float32, float16 and bfloat16"
_ANY_DTYPE = re.compile(r"result_type|promote_types|is_floating_point|iinfo")  # or an accumulator is a float
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}


def other_dtypes(runs: Runs, free: list[str], text: str, plain: Answer) -> list[Idea]:
    return [*_mixed(runs, free), *_dtypes(runs, free, text, plain), *_indices(runs, free)]


def _retyped(names: list[str], dtype: str, text: str, **terms: object) -> Idea:
    return {"departure": {"terms": {name: {"dtype": [dtype], **terms} for name in names}}, "explored": text}


def _following(example: Example) -> list[str]:
    """The float operands that have the example's dtype because it is the example's."""
    operands = example.domain.operands
    return [x for x in example.arguments if operands[x].dtype is None and example.dtype in DIFFERENTIABLE]


def _mixed(runs: Runs, free: list[str]) -> Iterator[Idea]:
    """As weights and caches often are, one operand is kept in float32 beside activations in half precision."""
    dtypes = runs.example.domain.dtypes
    half = next((each for each in dtypes if each in ("bfloat16", "float16")), None)
    if half is not None and ("float32" in dtypes or runs.contract.dtypes is None):
        for name in [name for name in _following(runs.example)[1:] if name in free][:_MOST_MIXED]:
            idea = _retyped([name], "float32", f"with {name} in float32 and the others in {half}") | {"dtype": half}
            yield from [idea] if answer_to(runs, idea) else []


def _dtypes(runs: Runs, free: list[str], text: str, plain: Answer) -> Iterator[Idea]:
    """A contract that lists its dtypes has said which it is for. So has a reference that converts to another."""
    names, domain = _following(runs.example), runs.example.domain
    if runs.contract.dtypes is not None or not names or not {*names} <= {*free}:
        return
    for dtype in (each for each in DEFAULT_DTYPES if each not in domain.dtypes):
        yield from [idea] if tried(runs, idea := _retyped(names, dtype, f"in {dtype}")) else []
    if plain.ops & _PRODUCTS:  # tensor cores take neither of the rest
        return
    wide = _retyped(names, "float64", "in float64") | {"lenient": _BEYOND}
    if (answer := answer_to(runs, wide)) and {x for x in answer.dtypes if x.is_floating_point} == {torch.float64}:
        yield wide
    whole = _retyped(names, "int64", "in int64", min=-(2**40), max=2**40) | {"lenient": _BEYOND}
    unbounded = all((x.min, x.max, x.prepare) == (None,) * 3 for x in map(domain.operands.__getitem__, names))
    largest = max(each.numel() for each in runs.example.tensors.values())
    accumulates = any(x.startswith("cum") for x in plain.ops) or any(x.numel() < largest for x in plain.results)
    answer = answer_to(runs, whole) if unbounded and (not accumulates or _ANY_DTYPE.search(text)) else None
    if answer and not any(x.is_floating_point for x in answer.dtypes):
        yield whole


def _indices(runs: Runs, free: list[str]) -> Iterator[Idea]:
    tensors, declared = runs.example.tensors, runs.contract.operands
    names = [
        name
        for name, operand in integer_operands(runs, free).items()
        if (operand.below, operand.offsets) != (None, None) and declared.get(name, Operand()).dtype is None
    ]
    other = "int32" if any(tensors[name].dtype == torch.int64 for name in names) else "int64"
    if names and tried(runs, idea := _retyped(names, other, f"with {' and '.join(names)} in {other}")):
        yield idea
