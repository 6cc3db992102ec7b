"""Operands in other dtypes and shapes, and with the values that the code itself singles out."""

from collections.abc import Iterator

from verify.fuzz.checks import MOST_ELEMENTS, Wish
from verify.fuzz.checks.exploring import asked, by_call, ideas_from
from verify.fuzz.checks.exploring.operands.dtypes import other_dtypes
from verify.fuzz.checks.exploring.operands.ideas import applied
from verify.fuzz.checks.exploring.operands.shapes import other_shapes
from verify.fuzz.checks.exploring.operands.values import other_values
from verify.fuzz.inputs.departures import Departed
from verify.fuzz.inputs.domain import callable_of
from verify.fuzz.model.observations import Outline, Seen
from verify.fuzz.running.remarks import Fact, Remark
from verify.fuzz.running.runs import Runs
from verify.reach.compared import Code

COVERS = "other operands"
_NAME = "operands"

varied = applied


def wanted(outline: Outline, seen: Seen) -> Iterator[Wish]:
    for bases in by_call(outline, seen):
        first, traits = bases[0]
        yield first.again()
        alike = [x for x in bases if x[1].ordinary and (x[1].dtype, x[1].absent) == (traits.dtype, traits.absent)]
        large = max(alike or bases[:1], key=lambda x: x[1].elements * (x[1].elements <= MOST_ELEMENTS // 8))[0]
        for idea in ideas_from(_NAME, first, seen):
            yield first.again(**idea)
            if "planted" in idea or "also" in str(idea.get("departure")):  # values cost no compile
                yield large.again(**idea)


def check(runs: Runs) -> Iterator[Remark]:
    contract, example = runs.contract, runs.example
    if isinstance(example.domain, Departed) or not example.ordinary:
        yield from [COVERS] * runs.comparison.judged
    elif not runs.comparison.failed and (plain := asked(runs, example)):
        free = [name for name in example.arguments if name not in contract.keep]
        code = Code(callable_of(contract.function))
        ideas = other_values(runs, free, code, plain)
        if "dtypes" not in contract.keep:
            ideas += other_dtypes(runs, free, code.host_text, plain)
        if "shapes" not in contract.keep:
            ideas += other_shapes(runs, free, code.host_text, plain)
        yield Fact(_NAME, ideas)
