"""The phrases and figures that every kind of report shares, so that they all say the same thing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from verify.results.functions import Case, FunctionResult
from verify.results.kernels import Accuracy, Finding, KernelResult
from verify.results.run import VERDICTS, Run, Unfinished

HEADLINES = {"pass": "Passed", "fail": "Failed", "unchecked": "Not fully checked"}
MEANINGS = {
    "fail": "wrong",
    "unchecked": "could not be judged, which is not a pass",
    "known": "outside the documented bound, within a recorded deviation",
    "measured": "no documented bound to judge by",
    "pass": "within its bound or budget",
}
FUNCTION_COLUMNS = ("verdict", "function", "max ULP", "mean", "torch", "inputs", "worst input", "bound")
KERNEL_COLUMNS = ("verdict", "kernel", "examples", "dtypes", "max ULP", "torch", "findings")
LOWER_BOUND = "≥ marks the largest error in a sample; the true maximum may be higher."
_MOST_NAMES = 5


@dataclass(frozen=True)
class Problem:
    """Something that failed, warned or was not checked."""

    level: str  # "fail", "unchecked" or "warn"
    subject: str
    kind: str
    message: str
    details: tuple[tuple[str, str], ...] = ()  # (label, text)

    def __str__(self) -> str:
        title = f"{self.level.upper()} {self.subject}" + (f": {self.kind}" if self.kind else "")
        return "\n".join([title, self.message, *(f"{label}: {text}" for label, text in self.details)])


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def max_ulp(function: FunctionResult) -> str:
    """A sampled maximum is only a lower bound, and says so."""
    return ("" if function.exhaustive or function.max_ulp is None else "≥") + figure(function.max_ulp)


def inputs(function: FunctionResult) -> str:
    if function.exhaustive and function.inputs.bit_count() == 1:
        return f"all 2^{function.inputs.bit_length() - 1}"
    return f"{'all ' if function.exhaustive else ''}{function.inputs:,}"


def tally(run: Run) -> str:
    """Such as "61 functions, 3 kernels: 1 fail, 63 pass"."""
    sizes = {"function": len(run.functions), "kernel": len(run.kernels), "unfinished unit": len(run.unfinished)}
    counts = run.counts
    subjects = ", ".join(plural(size, noun) for noun, size in sizes.items() if size)
    verdicts = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])
    return f"{subjects}: {verdicts}" if counts else "no results"


def device(run: Run) -> str:
    return run.environment.get("device", "an unknown device")


def versions(run: Run) -> str:
    facts = {
        "triton": run.environment.get("triton"),
        "torch": run.environment.get("torch"),
        "libdevice": run.environment.get("libdevice_sha256", "")[:12],
        "seed": run.seed,
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value not in (None, ""))


def kernels(run: Run) -> list[KernelResult]:
    """The run's kernels, named by their file too where two share a name."""
    names = Counter(kernel.name for kernel in run.kernels)
    return [
        replace(kernel, name=f"{kernel.file}:{kernel.name}") if kernel.file and names[kernel.name] > 1 else kernel
        for kernel in run.kernels
    ]


def function_row(function: FunctionResult) -> tuple[str, ...]:
    figures = (max_ulp(function), figure(function.mean_ulp), figure(function.torch_max_ulp), inputs(function))
    return function.verdict, function.label, *figures, ", ".join(function.worst_input), function.bound or "none"


def kernel_row(kernel: KernelResult) -> tuple[str, ...]:
    shown = leading_accuracy(kernel)
    errors = figure(shown.max_ulp), figure(shown.torch_max_ulp)
    return kernel.verdict, kernel.name, f"{kernel.examples:,}", dtypes(kernel), *errors, finding_kinds(kernel)


def leading_accuracy(kernel: KernelResult) -> Accuracy:
    """The errors that stand for the kernel in a table: float32's if it has them, since half dtypes hide much."""
    return min(kernel.accuracy, key=lambda row: (row.max_ulp is None, row.dtype != "float32"), default=Accuracy(""))


def dtypes(kernel: KernelResult) -> str:
    """The dtype of the leading errors, and how many others were checked."""
    return leading_accuracy(kernel).dtype + (f" +{len(kernel.accuracy) - 1}" if kernel.accuracy[1:] else "")


def finding_kinds(kernel: KernelResult) -> str:
    return ", ".join(dict.fromkeys(finding.kind for finding in kernel.findings))


def case(example: Case) -> str:
    wrong = "" if example.result == example.expected else f", not {example.expected}"
    return f"f({', '.join(example.inputs)}) = {example.result}{wrong}"


def explain_command(function: FunctionResult, example: Case) -> str:
    """Empty where `triton-verify explain` could not repeat the case from a name and dtypes alone."""
    if not function.name.startswith(("libdevice.", "tl.", "op.", "cast.")) or not function.ftz:
        return ""
    dtypes = ",".join(function.args if len(set(function.args)) > 1 else function.args[:1])
    return f"triton-verify explain {function.name} {' '.join(example.inputs)} --dtype {dtypes}"


def problems(run: Run) -> list[Problem]:
    """Failures first, then what was not checked, then warnings."""
    found = [
        *(problem for kernel in kernels(run) for problem in kernel_problems(kernel)),
        *(problem for function in run.functions for problem in function_problems(function)),
        *(unfinished_problem(unit) for unit in run.unfinished if unit.cause != "interrupted"),
    ]
    if skipped := [unit.name for unit in run.unfinished if unit.cause == "interrupted"]:
        names = ", ".join(skipped[:_MOST_NAMES]) + (", ..." if skipped[_MOST_NAMES:] else "")
        found.append(Problem("unchecked", plural(len(skipped), "unit"), "interrupted", f"not done: {names}"))
    return sorted(found, key=lambda problem: ("fail", "unchecked", "warn").index(problem.level))


def function_problems(function: FunctionResult) -> Iterator[Problem]:
    if function.verdict not in ("fail", "unchecked"):
        return
    unknown = [deviation for deviation in function.deviations if not deviation.known]
    details = [("where", f"{each.region} ({each.kind} on {plural(each.count, 'input')})") for each in unknown]
    details += [("explain", explain_command(function, each.example)) for each in unknown[:1]]
    kinds = ", ".join(dict.fromkeys(each.kind for each in unknown))
    yield Problem(
        function.verdict, function.label, kinds, function.message.removeprefix(f"{kinds}: "), _present(*details)
    )


def kernel_problems(kernel: KernelResult) -> Iterator[Problem]:
    levels = [finding_level(finding) for finding in kernel.findings]
    if kernel.verdict != "pass" and kernel.verdict not in levels:
        yield Problem(kernel.verdict, kernel.name, "", kernel.reason)
    for level, finding in zip(levels, kernel.findings, strict=True):
        yield Problem(level, kernel.name, finding.kind, finding.message, finding_details(finding))


def finding_level(finding: Finding) -> str:
    return "fail" if finding.severity == "fail" else "warn"


def finding_details(finding: Finding) -> tuple[tuple[str, str], ...]:
    return _present(
        ("only when", finding.condition.removeprefix("only when ")),
        ("at", "" if finding.location in finding.message else finding.location),
        ("example", finding.example),
        ("waived", finding.waived),
        ("replay", finding.replay),
        ("script", finding.script),
    )


def unfinished_problem(unit: Unfinished) -> Problem:
    return Problem("unchecked", unit.name, unit.cause, unit.message, _present(("input", unit.input)))


def _present(*details: tuple[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((label, text) for label, text in details if text)
