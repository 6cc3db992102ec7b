"""Gives a numerical finding its cause and its line, by asking the widened twin."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from verify.base.lines import Line
from verify.device.steering import TooCostly
from verify.fuzz.findings.parting import parting
from verify.fuzz.inputs.drawing import Undrawable
from verify.fuzz.inputs.dtypes import differences
from verify.fuzz.inputs.example import Example, refilled, with_sizes
from verify.fuzz.inputs.shapes import project
from verify.fuzz.inputs.values import Fill
from verify.fuzz.model.kinds import WRONG_VALUES, Kind, Severity
from verify.fuzz.model.observations import UNTOUCHED
from verify.fuzz.running.execution import Outcome, after_name, copied
from verify.fuzz.running.problems import Problem
from verify.fuzz.running.reference import Expected, Rejected
from verify.fuzz.running.remarks import Report
from verify.fuzz.running.runs import Runs
from verify.fuzz.store.folder import portable
from verify.oracle.judgement import Judgement, Ruling
from verify.results.kernels import Finding
from verify.run import Context
from verify.twin.machine.sites import CannotWiden
from verify.twin.questions.causes import Explanation, NumericalCause, explain
from verify.twin.questions.specimen import Specimen
from verify.twin.questions.tight import check_tightly

_NUMERICAL = (*WRONG_VALUES, Kind.GRADIENT)
_SECONDS_A_RUN = 1.5
_ROOMY_SIZES = (37, 5, 19, 3)  # unequal, so that one size cannot stand in for another

Try = Callable[[Example], Report | None]


def attributed(
    finding: Finding, problem: Problem, report: Report, witness: Report, examine: Try, context: Context
) -> Finding:
    """`report` shows the problem on its smallest example, and `witness` on the one where it was found."""
    if problem.kind is Kind.TF32:
        file, _, number = problem.location.rpartition(":")
        return replace(finding, cause=str(NumericalCause.ROUNDING), source=Line(file, int(number)).text)
    if problem.kind is Kind.OTHER_BITS:
        line, advice = parting(report.runs)
        return replace(
            finding, advice=advice, location=portable(str(line or ""), context), source=line.text if line else ""
        )
    if problem.kind not in _NUMERICAL or report.outcome.error is not None:
        return finding
    runs = report.runs if problem.example is None else _runs_of(problem.example, report.runs)
    if runs is None or runs.first.error is not None:
        return finding
    specimen = replace(_specimen(runs), others=lambda: _others(report, witness, examine), most_seconds=_SECONDS_A_RUN)
    found = _explanation(problem, runs, specimen)
    if found is None or (problem.severity is Severity.WARN and found.cause is NumericalCause.FORMULA and finding.minor):
        return finding
    untouched = problem.subject in report.facts.get(UNTOUCHED, ())
    if found.guessed and (untouched or (report.fallback and 0 in report.example.sizes.values())):
        return replace(finding, advice=_without_a_kernel(problem.subject, runs))
    finding = replace(finding, cause=str(found.cause), advice=portable(found.advice, context))
    if found.line is None:
        return finding
    return replace(finding, location=portable(str(found.line), context), source=found.line.text)


def misaddressed(finding: Finding) -> Finding:
    """No twin is needed to tell that the wrong element is wrong in float64 too."""
    return replace(finding, cause=str(NumericalCause.FORMULA)) if finding.kind in _NUMERICAL else finding


def _without_a_kernel(result: str, runs: Runs) -> str:
    for name, now in runs.first.after_forward.items():
        if result == after_name(name) and not differences(now, runs.example.arguments[name].data).any():
            whose = "module" if name in runs.example.domain.state_operands else "function"
            return f"The reference changes `{name}`, and your {whose} leaves it alone."
    return "No Triton kernel has a part in this result, so look in the wrapper."


def _runs_of(example: Example, like: Runs) -> Runs | None:
    """None for a launch that is too slow to run whole."""
    with suppress(Rejected, TooCostly):
        return Runs(like.setup, Expected(like.contract, example), like.extras, thrifty=True)
    return None


def _explanation(problem: Problem, runs: Runs, specimen: Specimen) -> Explanation | None:
    if not runs.comparison.judged or not specimen.real:
        return None
    if runs.contract.accept is not None:
        return explain(specimen, next(iter(specimen.real)), Judgement(Ruling.FAIL))
    if problem.subject not in specimen.real:
        return None
    if problem.judgement is not None:
        return explain(specimen, problem.subject, problem.judgement)
    with suppress(CannotWiden):
        if "formula" in runs.extras and (fault := check_tightly(specimen, problem.subject)):
            return fault.explain()
    return None


def _specimen(runs: Runs) -> Specimen:
    return runs.specimen() if runs.contract.accept is None else _under_accept(runs)


def _under_accept(runs: Runs) -> Specimen:
    """`accept` judges all the results of a run together."""
    outcomes: list[Outcome] = []

    def results() -> Mapping[str, Tensor]:
        outcome = runs.twins_home.run()
        outcomes.append(replace(outcome, result=copied(outcome.result)))  # what an edited kernel wrote is undone
        return outcome.tensors()

    def judge(name: str, tensor: Tensor, **options: Any) -> Judgement:
        known = (each for each in (runs.first, *outcomes) if each.tensors().get(name) is tensor)
        outcome = next(known, None) or outcomes[-1]  # an edited run gives copies, and is judged before the next one
        refused = any(runs.expected.accepted(outcome.result))
        return Judgement(Ruling.FAIL if refused else Ruling.PASS, elements=tensor.numel())

    return replace(runs.specimen(), run=results, judge=judge)


def _others(report: Report, witness: Report, examine: Try) -> Iterator[Specimen]:
    """A repair has to mend the witness too, and leave plain examples right."""
    reports = [witness] * (witness is not report)
    for example in filter(None, (report.example, _roomy(report.example))):
        with suppress(Undrawable):
            reports += filter(None, [examine(_plain(example))])
    for each in reports:
        has_judge = each.runs.expected.oracle is not None or each.runs.contract.accept is not None
        if each.outcome.error is None and each.runs.comparison.judged and has_judge:
            yield _specimen(each.runs)


def _roomy(example: Example) -> Example | None:
    ordered = sorted(example.sizes, key=lambda name: -example.sizes[name])
    least = dict(zip(ordered, _ROOMY_SIZES, strict=False))
    sizes = project(example.domain, {name: max(size, least.get(name, 2)) for name, size in example.sizes.items()})
    return with_sizes(example, sizes) if sizes and sizes != example.sizes else None


def _plain(example: Example) -> Example:
    for position, (name, argument) in enumerate(example.arguments.items()):
        if argument.data.is_floating_point() and name not in example.aliases:
            example = refilled(example, name, Fill(seed=example.seed + position + 1))
    return example
