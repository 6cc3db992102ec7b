"""Tells a layout that is taken for granted from the wrong values, wild reads and races that follow from it.

An axis that is expanded has memory for one index only. So code that ignores its stride faults, at the very access.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from verify.base.lines import Line
from verify.device.faults import DeviceFault
from verify.device.steering import TooCostly
from verify.fuzz.inputs.example import Example, with_sizes
from verify.fuzz.inputs.layouts import CONTIGUOUS, EXPANDED, Layout
from verify.fuzz.inputs.shapes import project
from verify.fuzz.model.kinds import INCOMING, WRONG_VALUES, Kind, Severity
from verify.fuzz.model.observations import Views
from verify.fuzz.model.terms import Declaration, either
from verify.fuzz.running.problems import Problem
from verify.fuzz.running.remarks import Report
from verify.fuzz.running.runs import Runs

_SYMPTOMS = {
    *WRONG_VALUES,
    *(Kind.GRADIENT, Kind.OUT_OF_BOUNDS, Kind.RACE, Kind.UNINITIALIZED, Kind.NONDETERMINISTIC, Kind.INPUT_MUTATED),
}
_ASSUMED = (
    "So a layout is taken for granted: in an offset, in a tensor from empty_like, which inherits the strides, or in a "
    "copy that is updated in place of the operand."
)
_FIRST, _LAST, _ALL = (Layout(EXPANDED, variant) for variant in range(3))


def views_behind(problem: Problem, report: Report, ends: Callable[[Example], bool]) -> list[str]:
    """The tensors that are views, if the problem `ends` once they are contiguous."""
    example = report.example
    if problem.kind not in _SYMPTOMS or problem.severity is not Severity.FAIL or example.aliases:
        return []
    if problem.example and _layouts(problem.example) != _layouts(example):  # a check laid it out in its own way
        return []
    operands = [name for name, argument in example.arguments.items() if argument.layout_name != CONTIGUOUS]
    incoming = [INCOMING] * (example.wants_gradients and example.incoming.name != CONTIGUOUS)
    choices = dict.fromkeys(map(tuple, [incoming, *([name] for name in operands), operands, operands + incoming]))
    return next((list(names) for names in choices if names and ends(_laid_out(example, names, Layout()))), [])


def _layouts(example: Example) -> list[object]:
    return [example.incoming, *((x.layout, x.data.shape) for x in example.arguments.values())]


def blamed_on(views: list[str], problem: Problem, report: Report) -> tuple[Problem, Views]:
    """At the access that ignores a stride, if there is one. Other tensors that one edit would mend are named too."""
    example, runs = report.example, report.runs.simulated or report.runs
    sizes = project(example.domain, {name: max(size, 2) for name, size in example.sizes.items()})
    plain = replace((sizes and with_sizes(example, sizes)) or example, incoming=Layout())
    plain = plain.with_arguments(layout=Layout())
    faults = _ignored(runs, plain) if runs.run(plain).error is None else {}
    lenders = {name: lender for name in faults if (lender := _lender(runs, plain, name, faults))}
    misread = [name for name in views if name in faults]
    if not problem.location:  # an access that has gone astray by itself may be another tensor's
        misread += [name for name, lender in lenders.items() if lender in views]
    if not misread:
        advice = f"This goes away with {either(views, 'and')} contiguous. {_ASSUMED}"
        condition = f"only when {either(views)} is not contiguous"
        return replace(problem, advice=advice, condition=condition), Views(views, located=False)
    name, line = misread[0], Line(faults[misread[0]].file, faults[misread[0]].line)
    verb = "written" if "store" in line.text and "load" not in line.text else "read"
    how = f"with the strides of `{lenders[name]}`" if name in lenders else _without_which(runs, plain, name)
    alike = [other for other in faults if (other == INCOMING) == (name == INCOMING)]
    label = name if name == INCOMING else f"`{name}`"
    if others := [f"`{other}`" for other in alike if other != name and lenders.get(other) == lenders.get(name)]:
        label += f", like {either(others, 'and')},"
    alike = list(dict.fromkeys([*alike, *(lenders[other] for other in alike if other in lenders)]))
    problem = replace(
        problem,
        message=f"{label} is {verb} {how}, so {problem.message}",
        location=str(line),
        source=line.text,
        condition=f"only when {either(alike)} is not contiguous",
        advice=f"Pass the strides to the kernel, or call .contiguous() on {either(alike, 'and')} in the wrapper.",
    )
    return problem, Views(list(dict.fromkeys([*alike, *views])), located=True)


def _lender(runs: Runs, plain: Example, name: str, ignored: Collection[str]) -> str | None:
    """The operand by whose strides this one is addressed: with both expanded, nothing goes astray."""
    shapes = {each: argument.data.shape for each, argument in plain.arguments.items()}
    others = [each for each in _may_be_views(plain) if each not in ignored and each in shapes]
    alike = (each for each in others if shapes[each] == shapes.get(name))
    return next((each for each in alike if _error(runs, plain, [name, each], _ALL) is None), None)


def _without_which(runs: Runs, plain: Example, name: str) -> str:
    axes = [axis for axis, layout in (("first", _FIRST), ("last", _LAST)) if _fault(runs, plain, name, layout)]
    if len(axes) == 1:
        return f"without the stride of its {axes[0]} axis"
    return "as if it were contiguous" if axes else "without regard to one of its strides"


def without_views(names: list[str], example: Example) -> Declaration | None:
    """None if the user's own call has such a view."""
    given, terms = example.domain.given, {"layouts": [CONTIGUOUS]}
    if any(given[name].layout.name != CONTIGUOUS for name in names if name in given):
        return None
    operands, incoming = {name: terms for name in names if name != INCOMING}, terms if INCOMING in names else {}
    return Declaration("If no caller passes a view, declare {}", operands=operands, incoming=incoming)


def _may_be_views(plain: Example) -> list[str]:
    domain = plain.domain
    names = [name for name in plain.arguments if list(domain.layouts(name)) != [CONTIGUOUS]]
    return names + [INCOMING] * (plain.wants_gradients and list(domain.incoming.layouts or ()) != [CONTIGUOUS])


def _ignored(runs: Runs, plain: Example) -> dict[str, DeviceFault]:
    return {name: fault for name in _may_be_views(plain) if (fault := _fault(runs, plain, name, _ALL))}


def _fault(runs: Runs, plain: Example, name: str, layout: Layout) -> DeviceFault | None:
    error = _error(runs, plain, [name], layout)
    return error if isinstance(error, DeviceFault) and error.kind == Kind.OUT_OF_BOUNDS and error.line else None


def _error(runs: Runs, plain: Example, names: Sequence[str], layout: Layout) -> BaseException | None:
    try:
        return runs.run(_laid_out(plain, names, layout), thrifty=True).error
    except TooCostly as error:
        return error


def _laid_out(example: Example, names: Sequence[str], layout: Layout) -> Example:
    operands = [name for name in names if name != INCOMING]
    example = example.with_arguments(*operands, layout=layout) if operands else example
    return replace(example, incoming=layout) if INCOMING in names else example
