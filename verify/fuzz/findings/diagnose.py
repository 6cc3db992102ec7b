"""From the plainest example that showed a symptom to its finding: shrunk, confirmed, explained and saved."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

from triton import CompilationError

from verify.errors import UsageError
from verify.fuzz.checks import variation_for
from verify.fuzz.examples.sources import example_for, shrink_drawn
from verify.fuzz.examples.subject import Subject
from verify.fuzz.findings.attributing import attributed, misaddressed
from verify.fuzz.findings.explaining import Explainer
from verify.fuzz.findings.observing import note_problem
from verify.fuzz.findings.refusals import Refusals
from verify.fuzz.findings.shrinking import Shrinker
from verify.fuzz.findings.strides import blamed_on, views_behind, without_views
from verify.fuzz.inputs.describing import traits_of
from verify.fuzz.inputs.example import Example
from verify.fuzz.inputs.layouts import CONTIGUOUS
from verify.fuzz.inputs.stating import with_declaration
from verify.fuzz.model.kinds import INCOMING, REFUSED_WHEN, Covered, Kind, Severity
from verify.fuzz.model.observations import (
    MPMATH,
    SEPARATOR,
    Effort,
    Inquiry,
    Observation,
    Source,
    Standing,
    Ticket,
    family_of,
)
from verify.fuzz.model.terms import Declaration
from verify.fuzz.running.problems import Problem, harness_problem, summary
from verify.fuzz.running.promises import limit_of
from verify.fuzz.running.remarks import Report
from verify.fuzz.store.folder import portable

_TRIES_FOR_A_FAILURE, _TRIES_FOR_A_WARNING = 120, 15
# By `Report.seconds`. After a try that took this long, none of twice its size is made.
_SECONDS_A_TRY, _SECONDS_A_STUDY = 0.15, 15.0
# A declaration in the twin's advice, which has been tried on one example only.
_GRANTING = re.compile(r" (If the rounding is intended, add) grant=(\{.*?\}) (to the contract\.)")


class Examine(Protocol):
    """Gives None for an example that cannot be tried."""

    def __call__(self, example: Example, extras: Collection[str] = (), cut: bool = False) -> Report | None: ...


def diagnose(subject: Subject, ticket: Ticket, inquiry: Inquiry, examine: Examine) -> Observation:
    """An error on the way, as from a `prepare` that cannot take a smaller size, does not cost the finding.

    One of the harness's own rules out a pass all the same.
    """
    if inquiry.effort is Effort.NARROW:
        return _narrowed(subject, ticket, examine)
    try:
        return _diagnosed(subject, ticket, inquiry, examine)
    except Exception as error:
        omission = None if isinstance(error, UsageError) else harness_problem(error).omission
        seen = _diagnosed(subject, ticket, replace(inquiry, effort=Effort.SAVE), examine)
        notes = seen.notes or [f"a finding is shown as first seen, since its study raised {summary(error)}"]
        return replace(seen, notes=notes, omissions=[omission] if omission else [])


def _narrowed(subject: Subject, ticket: Ticket, examine: Examine) -> Observation:
    """The limits behind a refused example, and a finding if the contract lists what is refused."""
    seen = Observation(replace(ticket, again=True), Standing.REFUSED)
    try:
        report = examine(example_for(subject, ticket), cut=True)
        if report and isinstance(report.outcome.error, CompilationError):  # it may need an argument of 1 as a constant
            report = examine(report.example.launched(specialised=True))
        if report is None or report.outcome.error is None:
            return seen
        study = Refusals(report.runs, ticket.within)
    except UsageError:  # as from a `prepare` that cannot take another size
        return seen
    except Exception as error:
        return replace(seen, omissions=list(filter(None, [harness_problem(error).omission])))
    for problem, conditions in study.conditions.values():
        if problem.deliberate:
            seen.limits.append(replace(limit_of(problem), location=portable(problem.location, subject.context)))
            seen.facts.setdefault(REFUSED_WHEN, {})[seen.limits[-1].location] = conditions
    if study.start is None and subject.contract.dtypes and study.problem.deliberate:
        seen.traits = traits_of(report.example)  # the finding stands only if no example in this dtype runs
        study.named.append(replace(study.problem, example=report.example))
    for problem in study.named:
        assert problem.example is not None
        example = replace(problem.example, exact_sizes=True)  # so that its replay fails too
        advice = "The contract lists this outright, so the function may not refuse it. Support it, or leave it out."
        problem = replace(problem, location=portable(problem.location, subject.context), advice=advice, example=example)
        note_problem(seen, subject, problem, example, None, save=True)
    return replace(seen, narrowing=study.narrowing)


def _diagnosed(subject: Subject, ticket: Ticket, inquiry: Inquiry, examine: Examine) -> Observation:
    """A symptom that does not show again stays as it was first seen."""
    diagnosis, example = Observation(ticket, Standing.UNJUDGED), example_for(subject, ticket)
    report = None if inquiry.effort is Effort.SAVE else examine(example, ticket.extras, cut=True)
    problem = _recurrence(report, inquiry.symptom)
    if report is None or problem is None:
        kind, severity, location, about = inquiry.symptom.split(SEPARATOR, 3)
        problem = Problem(Kind(kind), Severity(severity), inquiry.finding.message, location, about)
        note_problem(diagnosis, subject, problem, example, None, save=True)
        return diagnosis
    witness, study = report, _Study(subject, ticket, inquiry, examine)
    cause, declaration, views = "", None, None  # a cause that has a name may be behind several symptoms
    if shrinks := inquiry.effort is Effort.SHRINK and problem.shrinkable:
        report, problem = study.shrunk(report) or (report, problem)
    explainable = study.is_failure or (problem.is_loud and not report.example.explored)
    if names := views_behind(problem, report, study.is_rid_of):
        problem, views = blamed_on(names, problem, report)
        problem = replace(problem, location=portable(problem.location, subject.context))
        cause = f"the layout of {INCOMING if views.names == [INCOMING] else 'an operand'}"
        declaration = without_views(views.names, report.example)
    elif shrinks and explainable and not study.is_drawn:
        config = next(iter(report.outcome.chosen.values()), "")
        explainer = Explainer(report.example, inquiry.failing, study.outcome_of, study.is_wrong)
        problem = replace(problem, condition=explainer.explain(config))
        declaration = explainer.declaration() if problem.example is None else None
        # Too short a size reads out of bounds, and too long a one is wrong.
        cause = explainer.assumed and f"the size {explainer.assumed}"
    note_problem(diagnosis, subject, problem, report.example, report, save=True)
    finding = diagnosis.findings[problem.symptom]
    if views and views.located:
        finding = misaddressed(finding)
    elif views or not cause:
        finding = attributed(finding, problem, report, witness, examine, subject.context)
        if views and finding.advice != problem.advice:
            finding.advice = f"{problem.advice} {finding.advice}"
    if granting := _GRANTING.search(finding.advice):
        finding.advice = finding.advice.replace(granting[0], "")
        lines = re.findall(r'"([^"]*)": "why"', granting[2])
        declaration = Declaration(f"{granting[1]} {{}} {granting[3]}", grant=dict.fromkeys(lines, "why"))
    elif declaration and not study.is_failure:  # a warning rules out no pass, so there is nothing to try
        finding.advice = declaration.after(finding.advice, with_declaration(subject.contract, declaration)[1])
    declaration = declaration if study.is_failure and subject.contract.infers else None
    return replace(diagnosis, findings={cause or problem.symptom: finding}, declaration=declaration, views=views)


class _Study:
    """Tries other examples for one symptom."""

    def __init__(self, subject: Subject, ticket: Ticket, inquiry: Inquiry, examine: Examine) -> None:
        self.subject, self.ticket, self.symptom, self.examine = subject, ticket, inquiry.symptom, examine
        self.is_failure = (
            inquiry.finding.severity == Severity.FAIL and inquiry.finding.kind not in subject.contract.waive
        )
        self.is_drawn = ticket.source is Source.STRATEGY and not variation_for(ticket)
        self.extras: list[str] = [extra for extra in ticket.extras if extra != MPMATH]
        self._only_views = all({*x.layouts.values(), x.incoming} != {CONTIGUOUS} for x in inquiry.failing)
        self._seconds, self._dear = _SECONDS_A_STUDY, list[Example]()

    def fails(self, example: Example) -> bool:
        return _recurrence(self._tried(example), self.symptom) is not None

    def _tried(self, example: Example) -> Report | None:
        if self._seconds <= 0 or any(_outgrows(example, dear) for dear in self._dear):
            return None
        report = self.examine(example, self.extras)
        if report is not None:
            self._seconds -= report.seconds
            self._dear += [example] * (report.seconds > _SECONDS_A_TRY)
        return report

    def is_wrong(self, example: Example) -> bool:
        return (report := self._tried(example)) is not None and report.failed

    def is_rid_of(self, example: Example) -> bool:
        """Whether it runs without this symptom. Another fault may end it early, if only views ever showed this one."""
        if (report := self.examine(example, self.extras)) is None or _recurrence(report, self.symptom):
            return False
        return Covered.VALUES in report.covered or (self._only_views and report.failed)

    def outcome_of(self, example: Example) -> bool | None:
        """Whether it fails so; None if it could not be judged, or fails in another way."""
        report, waive = self._tried(example), self.subject.contract.waive
        if report is None or _recurrence(report, self.symptom) is not None:
            return None if report is None else True
        harmless = [*waive, Kind.INPUT_MUTATED]  # that hides no other symptom
        otherwise = any(x.severity is Severity.FAIL and x.kind not in harmless for x in report.problems)
        return False if Covered.VALUES in report.covered and not otherwise else None

    def shrunk(self, report: Report) -> tuple[Report, Problem] | None:
        start, outcome = report.example, report.outcome  # less what this function turned out to have no use for
        start = start if outcome.chosen else start.launched(config=0, tuning=False)
        start = start if outcome.in_backward or outcome.error else start.with_arguments(requires_grad=False)
        if not self.is_failure:  # not worth a compile: it stays on its variant
            return self._adopted(self._shrink(start, _TRIES_FOR_A_WARNING, False), self.extras, False)
        # Unspecialised variants are few, so they are tried first; but the result must fail as the user's launch does.
        for only_specialised in (False, True):
            shrunk = self._shrink(start.launched(specialised=True), _TRIES_FOR_A_FAILURE, only_specialised)
            if adopted := self._adopted(shrunk, [*self.extras, MPMATH], specialised=True):
                return adopted
        return None

    def _shrink(self, start: Example, tries: int, only_specialised: bool) -> Example:
        if not self.is_drawn:
            tables = self.subject.tables if self.is_failure else []
            main_dtype = next((x.main_dtype for x in tables if x.domain.blanks is start.domain.blanks), start.dtype)

            def fails(example: Example) -> bool:
                return (example.launching.specialised or not only_specialised) and self.fails(example)

            return Shrinker(start, fails, tries).shrink(main_dtype)
        simplest = [start]

        def keep_if_failing(example: Example) -> bool:
            example = example.launched(specialised=True) if only_specialised else example
            simplest[:] = [example] if self.fails(example) else simplest
            return simplest[0] is example

        shrink_drawn(self.subject, self.ticket, keep_if_failing, 2 * tries)
        return simplest[0]

    def _adopted(self, example: Example, extras: list[str], specialised: bool) -> tuple[Report, Problem] | None:
        report = self.examine(example.launched(specialised=True) if specialised else example, extras)
        problem = _recurrence(report, self.symptom)
        if report is None or problem is None:
            return None
        return replace(report, example=replace(report.example, launching=example.launching)), problem


def _outgrows(example: Example, dear: Example) -> bool:
    """Where the cost grows faster than the operands do, the multiples of ever larger blocks would take minutes."""
    sizes = [(size, dear.sizes.get(name, 1)) for name, size in example.sizes.items()]
    return all(new >= old for new, old in sizes) and any(new > 1.9 * old for new, old in sizes)


def _recurrence(report: Report | None, symptom: str) -> Problem | None:
    problems = report.problems if report else []
    exact = (each for each in problems if each.symptom == symptom)
    return next(exact, None) or next((each for each in problems if family_of(each.symptom) == family_of(symptom)), None)
