"""The problems of many examples, gathered by cause; then shrunk, merged and explained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from verify.fuzz.checks.examiner import Report
from verify.fuzz.checks.problems import FAIL, UNCHECKED, WARN, Cause, Problem
from verify.fuzz.findings.explaining import Explainer, Traits
from verify.fuzz.findings.shrinking import Shrinker
from verify.fuzz.inputs.case import Case
from verify.fuzz.inputs.domain import Domain

Waivers = Mapping[str, str]

_SHRINK_TRIES = {FAIL: 120, WARN: 15}
_MOST_REFINED = 6
_WRONG_VALUES = {"inaccurate", "special-value"}


def severity_of(problem: Problem, waive: Waivers) -> str:
    return WARN if problem.kind in waive else problem.severity


def fails_for_good(report: Report, waive: Waivers) -> bool:
    return any(severity_of(problem, waive) == FAIL for problem in report.problems)


@dataclass
class Clue:
    """The examples that showed one cause. Only the plainest is kept whole."""

    report: Report
    problem: Problem
    count: int = 0
    traits: Traits = field(default_factory=Traits)
    condition: str = ""


class Evidence:
    def __init__(self, waive: Waivers) -> None:
        self.waive = waive
        self.clues: dict[Cause, Clue] = {}

    def add(self, report: Report) -> None:
        firsts = {problem.cause: problem for problem in reversed(report.problems) if problem.severity != UNCHECKED}
        for cause, problem in firsts.items():
            clue = self.clues.setdefault(cause, Clue(report, problem))
            clue.count += 1
            clue.traits.add(report.case)
            if _plainness(report.case) < _plainness(clue.report.case):
                clue.report, clue.problem = report, problem

    def keep_failures_besides(self, other: "Evidence") -> None:
        known = {_family(cause) for cause in other.clues}
        self.clues = {
            cause: clue for cause, clue in self.clues.items() if cause[1] == FAIL and _family(cause) not in known
        }

    def ranked(self) -> list[Clue]:
        """Failures first, and the commonest first. A warning beside a failure of its kind is the same fault."""
        failing = {kind for kind, severity, *_ in self.clues if severity == FAIL}
        if (failing - self.waive.keys()) & {*_WRONG_VALUES, "uninitialized"}:
            failing |= {*_WRONG_VALUES, "nondeterministic"}
        kept = [
            clue for clue in self.clues.values() if clue.problem.severity == FAIL or clue.problem.kind not in failing
        ]
        return sorted(kept, key=lambda clue: (severity_of(clue.problem, self.waive) != FAIL, -clue.count))


@dataclass
class Inquiry:
    """`examine(case, key, mpmath)` gives None for an example that cannot be tried; `key` names the step it is for."""

    domain: Domain
    main_dtype: str
    waive: Waivers
    examine: Callable[[Case, str, bool], Report | None]

    def refine(self, clues: list[Clue]) -> list[Clue]:
        for position, clue in enumerate(clues[:_MOST_REFINED]):
            if not clue.problem.ruinous:
                self._shrink(clue, f"shrinking finding {position}")
        merged: dict[Cause, Clue] = {}
        for clue in clues:
            if (known := merged.setdefault(clue.problem.cause, clue)) is not clue:
                known.count += clue.count
                known.traits.absorb(clue.traits)
        for position, clue in enumerate(list(merged.values())[:_MOST_REFINED]):
            if not clue.problem.ruinous and severity_of(clue.problem, self.waive) == FAIL:
                self._explain(clue, f"explaining finding {position}")
        return list(merged.values())

    def _shrink(self, clue: Clue, key: str) -> None:
        def fails(case: Case) -> bool:
            return _recurrence(self.examine(case, key, False), clue.problem) is not None

        start = clue.report.case  # less what this function turned out to have no use for
        start = start if clue.report.chosen else start.launched(config=0, tuning=False)
        start = (
            start
            if clue.report.outcome.in_backward or clue.report.outcome.error
            else start.with_arguments(requires_grad=False)
        )
        if severity_of(clue.problem, self.waive) == WARN:  # not worth a compile: it stays on its variant
            shrunk = Shrinker(self.domain, start, fails, _SHRINK_TRIES[WARN]).shrink(start.dtype)
            self._adopt(clue, shrunk, self.examine(shrunk, key, False))
            return
        # Unspecialised variants are few, so they are tried first; but the result must fail as the user's launch does.
        start = start.launched(specialised=True)
        for test in (fails, lambda case: case.launching.specialised and fails(case)):
            shrunk = Shrinker(self.domain, start, test, _SHRINK_TRIES[FAIL]).shrink(self.main_dtype)
            if self._adopt(clue, shrunk, self.examine(shrunk.launched(specialised=True), key, True)):
                return

    def _adopt(self, clue: Clue, case: Case, report: Report | None) -> bool:
        problem = _recurrence(report, clue.problem)
        if report is None or problem is None:
            return False
        clue.report, clue.problem = replace(report, case=case), problem
        clue.traits.add(case)
        return True

    def _explain(self, clue: Clue, key: str) -> None:
        def fails(case: Case) -> bool | None:
            report = self.examine(case, key, False)
            if _recurrence(report, clue.problem) is not None:
                clue.traits.add(case)
                return True
            return False if report and "values" in report.checks and not fails_for_good(report, self.waive) else None

        config = next(iter(clue.report.chosen), "")
        clue.condition = Explainer(self.domain, clue.report.case, clue.traits, fails).explain(config)


def _plainness(case: Case) -> tuple[bool, int]:
    return not case.ordinary, case.elements


def _family(cause: Cause) -> Cause:
    """A wrong number and a wrong NaN in one tensor count as one cause: shrinking often turns one into the other."""
    return ("values", *cause[1:]) if cause[0] in _WRONG_VALUES else cause


def _recurrence(report: Report | None, problem: Problem) -> Problem | None:
    return next(
        (each for each in (report.problems if report else ()) if _family(each.cause) == _family(problem.cause)), None
    )
