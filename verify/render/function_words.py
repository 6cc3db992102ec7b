"""How reports put a math function's figures, cases and deviations."""

import re
import shlex
from contextlib import suppress

import numpy as np

from verify.base.phrases import figure
from verify.base.targets import DEFAULT_TARGET
from verify.results.functions import Case, DeviationCategory, FunctionResult, in_steps

LOWER_BOUND = "≥ marks the largest error in a sample; the true maximum may be higher."
CATEGORIES = {
    DeviationCategory.BREACH: "outside a documented bound",
    DeviationCategory.NO_BOUND: "a wrong special value, where no bound is documented",
    DeviationCategory.SIGNED_ZERO: "a zero of the wrong sign",
    DeviationCategory.BEHAVIOUR: "unlike the mathematical function, but against nothing that is promised",
}
_HEX = re.compile(r"-?0x[0-9a-f.]+p[-+]?\d+")
_AMONG_SUBNORMALS = re.compile(r"(?:^|and )(?:0|0x\S+) <= \|[xyzw]\| <= 0x1(?:p-126|\.fffffcp-127)(?!\d)")
_LONGEST_COUNT = 10**8


def max_ulp(function: FunctionResult) -> str:
    """A sampled maximum is only a lower bound, and says so."""
    return ("" if function.exhaustive or function.max_ulp is None else "≥") + figure(function.max_ulp)


def inputs(function: FunctionResult) -> str:
    if function.exhaustive and function.inputs.bit_count() == 1:
        return f"all 2^{function.inputs.bit_length() - 1}"
    count = f"{function.inputs:,}" if function.inputs < _LONGEST_COUNT else f"{function.inputs:.3g}"
    return f"all {count}" if function.exhaustive else count


def bound(function: FunctionResult) -> str:
    return in_steps(function.bound)


def bound_caveat(function: FunctionResult) -> str:
    """What "2 of 2 steps" leaves unsaid, unless one limit holds for every input."""
    if re.fullmatch(r"\d+ ULP|exact|", function.bound):
        return ""
    partial = "none" in function.bound or (" for " in function.bound and "else" not in function.bound)
    most = f"Up to {figure(function.max_steps)} steps in all. " if function.max_steps else ""
    return f"{most}The bound {'covers only some inputs' if partial else 'varies'}: {bound(function)}"


def errors_and_limits(function: FunctionResult) -> list[tuple[float, float, str]]:
    """The error that came nearest to the bound, its limit and their measure, for each measure that the bound uses."""
    plain = re.fullmatch(r"(\d{1,9}) ULP|exact", function.bound)
    if plain and not function.against_bound and function.max_steps is not None:
        return [(function.max_steps, int(plain[1] or 0), "steps")]  # all that a file of the first release holds
    return [(each.error, each.limit, each.measure) for each in function.against_bound]


def against_bound(function: FunctionResult) -> list[tuple[str, bool]]:
    """Such as "2 of 2 steps", and whether it is over."""
    return [(_beside(error, limit, measure), error > limit) for error, limit, measure in errors_and_limits(function)]


def categories(function: FunctionResult) -> dict[DeviationCategory, str]:
    """The label of each kind of deviation that it has. A breach that the largest error does not show says where."""
    labels = {category: str(category) for category in function.categories}
    overs = [over for _, over in against_bound(function)]
    breaches = [each for each in function.deviations if function.category_of(each) == DeviationCategory.BREACH]
    wrong_specials = sum(each.wrong for each in function.specials)
    if breaches and all(_AMONG_SUBNORMALS.search(each.region) for each in breaches):
        labels[DeviationCategory.BREACH] = "breach only at subnormals"
    elif breaches and overs and (not any(overs) or (function.max_steps == 0 and wrong_specials)):
        labels[DeviationCategory.BREACH] = "breach at special values"
    return labels


def worst_cases(function: FunctionResult) -> list[tuple[str, Case]]:
    """Those with the largest error in ULP, then under a title those that are worst by the bound's own measure."""
    cases = [("", case) for case in function.worst]
    for each in function.against_bound:
        if each.error and each.case not in function.worst:
            cases.append((f"Worst against the bound: {_beside(each.error, each.limit, each.measure)}", each.case))
    return cases


def _beside(error: float, limit: float, measure: str) -> str:
    if error == limit == 0:
        return "exact"
    unit = "step" if (measure, error if error > limit else limit) == ("steps", 1) else measure
    if error <= limit:
        return f"{figure(error)} of {figure(limit)} {unit}"
    return f"{figure(error)} {unit}, " + (f"over {figure(limit)}" if limit else "where it must be exact")


def decimal(text: str, dtype: str) -> str:
    """The text with each hex float in it as a short decimal that gives the same value of the dtype."""

    def convert(match: re.Match[str]) -> str:
        with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
            value = float.fromhex(match[0])
            narrow = np.float32(value)
            return str(narrow) if dtype not in ("float64", "") and float(narrow) == value else repr(value)
        return match[0]

    return _HEX.sub(convert, text)


def decimal_inputs(function: FunctionResult, case: Case) -> list[str]:
    dtypes = function.args + ["float64"] * len(case.inputs)
    return [decimal(text, dtype) for text, dtype in zip(case.inputs, dtypes, strict=False)]


def case_texts(function: FunctionResult, cases: list[Case]) -> list[str]:
    """Such as "f(0.5) = 0.0, not -0.0"."""
    texts = []
    for case in cases:
        result, expected = (decimal(text, function.returns) for text in (case.result, case.expected))
        wrong = "" if result == expected else f", not {expected}"
        texts.append(f"f({', '.join(decimal_inputs(function, case))}) = {result}{wrong}")
    return list(dict.fromkeys(texts))


def explain_command(function: FunctionResult, case: Case) -> str:
    """Empty where `triton-verify explain` could not repeat the case from a name and dtypes alone."""
    if not function.name.startswith(("libdevice.", "tl.", "op.", "cast.")):
        return ""
    dtypes = ",".join(function.args if len(set(function.args)) > 1 else function.args[:1])
    options = ([] if function.ftz else ["--no-ftz"]) + ["--target", function.target] * (
        function.target != DEFAULT_TARGET
    )
    return shlex.join(["triton-verify", "explain", function.name, *case.inputs, "--dtype", dtypes, *options])
