"""The whole check of one kernel: saved failures, then the scheduled examples, then a finding for each cause."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from triton import CompilationError

from verify.device import Device, cpu_device
from verify.fuzz.checks.comparison import Rejected
from verify.fuzz.checks.examiner import Examiner, Report
from verify.fuzz.checks.problems import FAIL, UNCHECKED, WARN, CudaFault, Problem
from verify.fuzz.checks.steering import TooCostly
from verify.fuzz.contract import DEFAULT_EXAMPLES, Contract
from verify.fuzz.findings.evidence import Clue, Evidence, Inquiry, fails_for_good, severity_of
from verify.fuzz.findings.shrinking import with_sizes
from verify.fuzz.findings.store import Store, portable, source_file
from verify.fuzz.inputs.case import Case, describe
from verify.fuzz.inputs.domain import domain_of
from verify.fuzz.inputs.drawing import Undrawable
from verify.fuzz.inputs.shapes import project
from verify.fuzz.schedule import Schedule
from verify.fuzz.survey import survey
from verify.fuzz.tally import Tally
from verify.results.kernels import Finding, KernelResult
from verify.run import Context, Crash, WorkerSpoiled

SECONDS_AN_EXAMPLE = 300
_AIMS_AN_EXAMPLE, _TURNS_AN_AIM = 2, 3  # how much may be drawn for each example that the reference accepts
_OUTSIDE = " outside the function"  # ends an example's key while the reference runs or the results are judged


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    examples: int | None = None  # by default the contract's; or under a time budget, no limit
    folder: str | Path | None = None  # for saved cases; None saves nothing
    first_failure: bool = False  # stop at the first failure, and leave it as it is
    isolated: bool = False  # in a worker, which is replaced after a CUDA fault


class _Stop(Exception):
    """Nothing more can be launched."""


def _problem_of(crash: Crash) -> Problem:
    """A worker that was lost while the function was not running says nothing about the function."""
    if str(crash.key).endswith(_OUTSIDE):
        message = f"the reference could not be run or replayed: {crash.message}, on {crash.attempt}"
        return Problem("crash", UNCHECKED, message)
    return Problem("crash", FAIL, crash.message)


class Campaign:
    def __init__(self, contract: Contract, device: Device, settings: Settings, context: Context) -> None:
        self.contract, self.device, self.settings, self.context = contract, device, settings, context
        self.deadline = None if context.seconds is None else time.monotonic() + context.seconds
        context.attempt(f"the reference of {contract.name} on small inputs")
        domain = domain_of(contract)
        learnt = survey(contract.reference, domain)
        self.domain = domain.with_inplace(learnt.overwritten)
        self.schedule = Schedule(self.domain, learnt, settings.seed, contract.gradients and contract.accept is None)
        usual = None if self.deadline else contract.examples or self.schedule.default_examples
        self.wanted = settings.examples or usual  # None: as many as time allows
        self.store = None if settings.folder is None else Store(settings.folder, contract, self.domain, context)
        self.crashes = {str(crash.key).removesuffix(_OUTSIDE): crash for crash in context.crashes}
        self.announced = ("", "")  # the text and key of the example at hand
        self.stopped = context.last_try
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.examiner = Examiner(self.contract, self.domain, self.device, self._in_function)
        self.tally, self.evidence = Tally(), Evidence(self.contract.waive)
        self.always_specialise = False

    def run(self) -> KernelResult:
        earlier = Evidence(self.contract.waive)
        # Entering the CPU device once makes every later entry cheap.
        with cpu_device() if self.device.kind == "cpu" else nullcontext(), suppress(_Stop):
            for name, case in self.store.failures() if self.store else ():
                if report := self._attempt(f"saved case {name}", case):
                    earlier.add(report)
            self._start_afresh()  # saved cases leave no trace on what follows, so that one seed gives one result
            for key, case in self._examples():
                self._count(self._attempt(key, case))
        findings = self._findings(self.evidence, refine=not self.settings.first_failure)
        earlier.keep_failures_besides(self.evidence)
        findings += self._findings(earlier, refine=False)
        return self._result(findings, self.domain.dtypes, 0 if self.deadline else self.wanted or 0)

    def replay(self, case: Case) -> KernelResult:
        with suppress(_Stop):
            self._count(self._attempt("the saved case", case.launched(specialised=True), audit=True))
        self.tally.launched += 0 in case.sizes.values()  # an empty example needs no launch
        return self._result(self._findings(self.evidence, refine=False), [case.dtype], 1)

    def _examples(self) -> Iterator[tuple[str, Case]]:
        tally, wanted, aims = self.tally, self.wanted, len(self.schedule.aims)
        for index in count():
            hopeless = index >= aims + _AIMS_AN_EXAMPLE * (wanted or max(tally.examples, DEFAULT_EXAMPLES))
            late = self.deadline is not None and tally.examples and time.monotonic() > self.deadline
            if tally.examples == wanted or hopeless or late:
                if index < aims:
                    why = "time ran out" if late else "few examples were asked for"
                    tally.note(f"{why}: covering every class takes {aims} examples")
                break
            with suppress(Undrawable):
                for turn in range(_TURNS_AN_AIM):  # a reference that wants, say, an even size must not cost the aim
                    rejected = tally.rejected
                    yield f"example {index}" + "'" * turn, self.schedule.case(index, turn)
                    if tally.rejected == rejected:
                        break
        for config in range(tally.configs):
            with suppress(Undrawable):
                for turn, case in enumerate(self.schedule.config_cases(config)):
                    yield f"example {turn} of autotune config {config}", case

    def _attempt(self, key: str, case: Case, audit: bool = False) -> Report | None:
        """The report on one example; None if it lies outside the reference's domain."""
        if key in self.crashes:
            return Report(case, [_problem_of(self.crashes.pop(key))])
        if self.stopped:
            if not any(other.startswith(("example", "saved")) for other in self.crashes):
                raise _Stop
            return None  # only the crashed examples are still looked for
        self._announce(key, case)
        audit |= self.tally.wants_audit(case)
        started = time.monotonic()
        try:
            report = self._confirmed(self._affordably(case, audit))
        except Rejected as error:
            self.tally.reject(str(error))
            return None
        except CudaFault as error:
            self._lose_gpu(error)
            return Report(case, [Problem("crash", FAIL, f"the GPU faulted, and the run could not go on: {error}")])
        if any(problem.ruinous for problem in report.problems):
            self.stopped = True
            self.tally.note("the run ended at the first endless loop")
        if not self.settings.isolated and time.monotonic() - started > SECONDS_AN_EXAMPLE:
            self.stopped = True
            self.tally.doubt = f"{key} took over {SECONDS_AN_EXAMPLE} s, the limit; bound the sizes with dims="
        return report

    def _lose_gpu(self, error: CudaFault) -> None:
        if self.settings.isolated:
            raise WorkerSpoiled(str(error)) from error
        self.stopped = True

    def _affordably(self, case: Case, audit: bool) -> Report:
        """The example, or as much of its longest dimension as can be compiled and run in good time."""
        case = case.launched(specialised=True) if self.always_specialise else case
        while True:
            try:
                return self.examiner.examine(case, thrifty=True, mpmath=audit)
            except TooCostly as error:
                name = max(case.sizes, key=case.sizes.__getitem__)
                sizes = project(self.domain, case.sizes | {name: case.sizes[name] // 2 + 1})
                smaller = with_sizes(self.domain, case, sizes) if sizes and sizes[name] < case.sizes[name] else None
                if smaller is None:
                    return self.examiner.examine(case, mpmath=audit)
                self.tally.note(f"the largest sizes of {name} were cut down: {error}")
                case = smaller

    def _confirmed(self, report: Report) -> Report:
        """A new failure counts only as the user's own launch would compile."""
        uncompiled = isinstance(report.outcome.error, CompilationError)
        new = [each for each in report.problems if each.severity != WARN and each.cause not in self.evidence.clues]
        if self.tally.doubt and not report.failed:
            new = []  # the verdict is already `unchecked`
        if report.case.launching.specialised or not (new or uncompiled) or any(each.ruinous for each in new):
            return report
        native = self.examiner.examine(report.case.launched(specialised=True))
        if report.outcome.error is not None and native.outcome.error is None:
            self.always_specialise = True  # the kernel runs only so, as one with a tensor descriptor may
        return native

    def _count(self, report: Report | None) -> None:
        if report is not None:
            self.tally.add(report)
            self.evidence.add(report)
            if self.settings.first_failure and fails_for_good(report, self.contract.waive):
                raise _Stop

    def _findings(self, evidence: Evidence, refine: bool) -> list[Finding]:
        clues = evidence.ranked()
        if refine:
            clues = Inquiry(self.domain, self.schedule.main_dtype, self.contract.waive, self._try).refine(clues)
        return [self._finding(clue) for clue in clues]

    def _try(self, case: Case, key: str, mpmath: bool) -> Report | None:
        """An example on the way to a finding. It counts towards nothing."""
        if self.stopped or key in self.crashes:
            return None
        self._announce(key, case)
        try:
            return self.examiner.examine(case, thrifty=not mpmath, mpmath=mpmath)
        except CudaFault as error:
            self._lose_gpu(error)
        except (Rejected, TooCostly):
            pass
        return None

    def _announce(self, key: str, case: Case) -> None:
        self.announced = f"{key}: {describe(case, values=False)}".replace("\n", "; "), key
        self._in_function(False)

    def _in_function(self, running: bool) -> None:
        text, key = self.announced
        self.context.attempt(text, key if running else key + _OUTSIDE)

    def _finding(self, clue: Clue) -> Finding:
        problem = clue.problem
        finding = Finding(
            problem.kind,
            severity_of(problem, self.contract.waive),
            portable(problem.message, self.context),
            describe(clue.report.case),
            clue.condition,
            portable(problem.location, self.context),
            clue.count,
            self.contract.waive.get(problem.kind, ""),
        )
        if self.store is not None:
            try:
                self.store.save(finding, clue.report, problem)
            except OSError as error:
                self.tally.note(f"cases could not be saved in {self.store.folder}: {error.strerror}")
        return finding

    def _result(self, findings: list[Finding], dtypes: Sequence[str], wanted: int) -> KernelResult:
        tally = self.tally
        for crash in self.crashes.values():
            problem = _problem_of(crash)
            if problem.severity == FAIL:
                findings.append(Finding("crash", FAIL, crash.message, crash.attempt))
            else:
                tally.doubt = tally.doubt or problem.message
        findings.sort(key=lambda finding: finding.severity != FAIL)
        failed = any(finding.severity == FAIL for finding in findings)
        reason = tally.why_unchecked(dtypes, wanted)
        if tally.rejected and tally.examples:
            tally.note(f"the reference raised on {tally.rejected} more example(s), first with {tally.rejection}")
        if tally.unaudited and not tally.audited:
            tally.note(f"no example was audited: {tally.unaudited}")
        if failed and tally.doubt:
            tally.note(f"not everything could be judged: {tally.doubt}")
        return KernelResult(
            self.contract.name,
            "fail" if failed else "unchecked" if reason else "pass",
            tally.examples,
            findings,
            "" if failed else portable(reason, self.context),
            portable(source_file(self.contract), self.context),
            self.device.name,
            self.settings.seed,
            self.contract.signature,
            [tally.accuracy[dtype] for dtype in self.domain.dtypes if dtype in tally.accuracy],
            tally.coverage,
            tally.wide_share,
            tally.audited,
            [portable(note, self.context) for note in tally.notes],
        )
