"""The ways to compute one function, side by side. The page's script has its own copy of `largest_within`."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

from verify.base.phrases import figure
from verify.render import cards, function_words
from verify.render.words import TextTable
from verify.results.functions import FunctionResult
from verify.results.run import Run

LEGEND = (
    "The error is in ULP, over ordinary inputs; ≥ marks a sample. Instructions are the machine instructions of one "
    "call, with every branch counted. Throughput is measured only on a GPU. torch runs a kernel of its own, so it has "
    "no cost here. The remarks are about all inputs."
)
_OTHER_NAMES = {"divide": "div", "fdiv": "div", "mod": "fmod", "nearbyint": "rint", "scalbn": "ldexp"}

Span = tuple[float, float, float]  # the least and the greatest input, and the largest error between them


@dataclass(frozen=True)
class Way:
    name: str
    max_ulp: float | None
    spans: list[Span]  # empty if the error is not kept by input
    exhaustive: bool
    instructions: int | None = None
    throughput: float | None = None
    remarks: str = ""

    @property
    def speed(self) -> str:
        return figure(self.throughput and self.throughput / 1e9)


def computed_by(name: str) -> str:
    """`exp` for `tl.exp`, `libdevice.exp` and `libdevice.fast_expf`. A cast and a user's function stand alone."""
    if name.startswith("cast.") or ":" in name:
        return name
    bare = re.sub(r"^fast_(\w+)f$|^(\w+)_rn$", r"\1\2", name.rpartition(".")[2])
    return _OTHER_NAMES.get(bare, bare)


def choices(run: Run) -> dict[str, list[Way]]:
    """By what they compute, such as `exp(float32)`: the cheapest first, and torch's last."""
    groups: dict[str, list[FunctionResult]] = {}
    # Joined runs may have measured one overload twice. The larger error stands.
    for name, function in dict(sorted(cards.functions(run), key=lambda named: named[1].max_ulp or 0)).items():
        groups.setdefault(computed_by(function.name) + name.removeprefix(function.name), []).append(function)
    on_a_gpu = not run.environment.get("device", "").startswith("CPU device")
    return {
        title: [*map(_way, sorted(group, key=_cheapness)), *_torch(group, on_a_gpu)]
        for title, group in sorted(groups.items())
    }


def worth_choosing(run: Run) -> dict[str, list[Way]]:
    """Those with several ways, of which one is not exact."""
    return {title: ways for title, ways in choices(run).items() if ways[1:] and any(way.max_ulp != 0 for way in ways)}


def _cheapness(function: FunctionResult) -> float:
    return math.inf if function.instructions is None else function.instructions


def _way(function: FunctionResult) -> Way:
    # The worst are kept. A zero within one ULP is the smallest subnormal rounded down, by code that keeps the others.
    flushed = [case for each in function.specials if each.kind == "flushed" for case in each.examples]
    flushes = any(case.ulp is None or case.ulp >= 1 for case in flushed)
    remarks = [
        *[function.verdict] * (function.verdict in ("fail", "unchecked")),
        *["flushes subnormals to zero"] * flushes,
        *function_words.categories(function).values(),
    ]
    cost = function.instructions, function.throughput
    return Way(function.name, function.max_ulp, _spans(function), function.exhaustive, *cost, "; ".join(remarks))


def _torch(group: list[FunctionResult], on_a_gpu: bool) -> list[Way]:
    if not (measured := [each for each in group if each.torch_max_ulp is not None]):
        return []
    best = max(measured, key=lambda each: each.torch_max_ulp or 0)
    spans = _between(best.ranges.edges, best.ranges.torch_max_ulp) if best.ranges else []
    swept = best.exhaustive and (on_a_gpu or best.inputs <= 2**16)
    return [Way("torch", best.torch_max_ulp, spans, swept, remarks="" if on_a_gpu else "on the CPU")]


def _spans(function: FunctionResult) -> list[Span]:
    """Files of earlier releases have only whole binades."""
    if function.ranges:
        return _between(function.ranges.edges, function.ranges.max_ulp)
    spans = []
    for profile in function.binades if len(function.args) == 1 and "float" in function.args[0] else ():
        edges = [math.ldexp(-1 if profile.negative else 1, min(edge, 1023)) for edge in profile.edges]
        spans += _between(edges, profile.max_ulp)
    return spans


def _between(edges: list[float], errors: list[float | None]) -> list[Span]:
    pairs = zip(pairwise(edges), errors, strict=False)
    return [(min(ends), max(ends), error) for ends, error in pairs if error is not None]


def largest_within(way: Way, low: float, high: float) -> tuple[str, str]:
    """The largest error for inputs from `low` to `high`, and the inputs that it holds for if those are more."""
    mark = "" if way.exhaustive else "≥"
    if way.max_ulp is None:
        return "not measured", ""
    if not way.spans or (low, high) == (-math.inf, math.inf):
        return mark + figure(way.max_ulp), "all inputs"
    touched = [each for each in way.spans if (each[0] < high and low < each[1]) or each[0] <= low == high <= each[1]]
    if not touched:
        return "no ordinary input" if way.exhaustive else "none sampled", ""
    error = max(each[2] for each in touched)
    # A span that reaches outside the range gives an upper limit, unless one inside it has the same error.
    start, end = min(((min(a, low), max(b, high)) for a, b, e in touched if e == error), key=lambda x: x != (low, high))
    return mark + figure(error), f"{start:.6g} to {end:.6g}"


def table(ways: list[Way], low: float, high: float) -> TextTable:
    header = ("way", "max ULP", "on", "instructions", "10^9 calls/s", "remarks")
    rows = [(x.name, *largest_within(x, low, high), figure(x.instructions), x.speed, x.remarks) for x in ways]
    return TextTable(header, rows, right=(1, 3, 4))
