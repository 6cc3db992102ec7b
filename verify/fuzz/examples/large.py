"""An example of production size: one run, on the card if there is one, and only the checks that such a size needs."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import psutil
import torch

from verify.base.work import WORK_PER_SECOND
from verify.compat.torch_inductor import is_compiled
from verify.device import launch_reports, launch_settings
from verify.device.card.turns import turn_on_the_card
from verify.device.launches import LaunchCall, describe, intercept_launches
from verify.device.steering import TooCostly
from verify.fuzz.checks import overflow, side_effects
from verify.fuzz.checks.fallback import same_without_launches
from verify.fuzz.checks.overflow.ends import beyond_memory
from verify.fuzz.checks.overflow.wraps import INT32_ELEMENTS
from verify.fuzz.examples.examine import examine
from verify.fuzz.inputs.dtypes import bits, copies_on
from verify.fuzz.inputs.example import Example, with_sizes
from verify.fuzz.inputs.shapes import MAX_ELEMENTS, largest_tensor, project
from verify.fuzz.inputs.threads import torch_threads
from verify.fuzz.model.kinds import Covered, Kind, Severity
from verify.fuzz.model.observations import family_of
from verify.fuzz.running.arena import POISONS
from verify.fuzz.running.execution import Outcome
from verify.fuzz.running.problems import Problem, problem_from, unchecked
from verify.fuzz.running.promises import is_named, weighed
from verify.fuzz.running.reference import Comparison, Expected, Rejected
from verify.fuzz.running.remarks import Fallback, Remark, Report
from verify.fuzz.running.roughly import far_off, is_in_question, widest_share
from verify.fuzz.running.runs import Runs, Setup
from verify.oracle.judgement import Judgement, Ruling
from verify.oracle.tolerance import Rms
from verify.results.verdicts import Omitted
from verify.twin.machine.sites import CannotWiden
from verify.twin.questions.opinion import SecondOpinion
from verify.twin.questions.specimen import half_of

COVERS = "production sizes"
MOST_ON_HOST, MOST_ON_CARD = 2**30, 2**32  # elements of one tensor
_COPIES = 6  # of the largest tensor, with the result, the caller's own and the oracle's slices
_LARGE_ON_CARD = 2**22 + 2**19  # the search for sizes stays below it
_SLICES_NAMED, _SLICES_MADE_UP, _ALL_SLICES = 16, 3, 10**9
_SECONDS_A_LAUNCH = 25
_MANY_PROGRAMS = 1024  # of fewer, the first may wait for all the others
_SMALL_ELEMENTS, _SMALL_SIZE, _FEW = 2**21, 64, 3


def elements_of(example: Example) -> int:
    """Of the largest tensor, which may be a result."""
    given = max((x.numel() for x in example.tensors.values()), default=0)
    return max(given, largest_tensor(example.domain, example.sizes)) if example.sizes else given


def is_large(setup: Setup, example: Example) -> bool:
    """With a GPU it starts sooner, unless no smaller example could get the CPU device's checks."""
    others = not (example.domain.has_fixed_shapes or setup.contract.random or setup.contract.previous)
    most = _LARGE_ON_CARD if setup.has_gpu and others and example.sizes else MAX_ELEMENTS
    return example.large or (elements_of(example) > most and not example.far)


def past_the_limit(setup: Setup, elements: int, itemsize: int) -> str:
    """Why a call with such a tensor cannot be run, if it cannot."""
    on_card = setup.has_gpu
    most = MAX_ELEMENTS if setup.contract.previous else MOST_ON_CARD if on_card else MOST_ON_HOST
    memory = torch.cuda.get_device_properties().total_memory if on_card else psutil.virtual_memory().total
    if elements > most:
        return f"it has a tensor of {elements:,} elements, and the limit is {most:,}"
    if (needed := _COPIES * elements * itemsize) > memory:
        return f"a tensor of {elements:,} elements takes {needed / 1e9:.0f} GB to check, of {memory / 1e9:.0f} GB here"
    return ""


def examine_large(setup: Setup, example: Example) -> Report:
    """If a small window of the example fails in the same way, the report is on that. Raises Rejected and CudaFault."""
    device = torch.device("cuda", torch.cuda.current_device()) if setup.has_gpu else torch.device("cpu")
    named = is_named(example)
    slices = _ALL_SLICES if setup.has_gpu else _SLICES_NAMED if named else _SLICES_MADE_UP
    with turn_on_the_card() if setup.has_gpu else nullcontext(), copies_on(device), torch_threads(setup.threads):
        there = example.with_data({name: x.to(device) for name, x in example.tensors.items()})
        contract = replace(setup.contract, baselines={})
        expected = Expected(contract, there, slices=slices, device=device if setup.has_gpu else None)
        runs = _LargeRuns(setup, expected, simulated=None)
        shown = replace(expected.example, arguments=example.arguments)
        report = Report(shown, runs, omissions=[*runs.omissions], limits=[*runs.limits])
        remarks = list(_remarks(runs))
    if isinstance(runs.first.error, TooCostly) and example.sizes:
        remarks += beyond_memory(setup, example, example.sizes)
    for remark in remarks:
        if not named and isinstance(remark, Problem) and remark.severity is Severity.UNCHECKED:
            remark = Omitted.SIZES(f"an example of {elements_of(example):,} elements was not judged: {remark.message}")
        report.add(replace(remark, ruinous=False) if isinstance(remark, Problem) else remark)
    report = weighed(report)
    failures = {family_of(x.symptom) for x in report.problems if x.severity is Severity.FAIL}
    for window in _windows(shown) if failures else ():
        with suppress(Rejected, TooCostly):
            small = examine(setup, window, thrifty=True)
            if failures <= {family_of(x.symptom) for x in small.problems}:
                return small
    return report


def _remarks(runs: "_LargeRuns") -> Iterator[Remark]:
    first = runs.first
    if first.error is not None:
        yield problem_from(first.error, first.in_backward)
        return
    yield from (each for each in side_effects.check(runs) if each is not Covered.RACES)
    if unwritten := _unwritten(runs):
        yield unwritten
        return
    comparison = None if runs.contract.random else runs.comparison  # random results would be compared whole
    if comparison is None or (runs.expected.oracle and runs.expected.oracle.draws_random_numbers):
        yield unchecked(Omitted.TOO_LARGE, f"random results are judged only up to {MAX_ELEMENTS:,} elements")
        return
    yield from (*comparison.problems, *comparison.omissions, *runs.roughly)
    yield from [COVERS, Covered.VALUES] * comparison.judged
    yield from [overflow.COVERS] * (comparison.judged and elements_of(runs.example) > INT32_ELEMENTS)
    yield from [Covered.GRADIENTS] * (comparison.judged and comparison.gradients)
    if (share := comparison.share) < 1 and not comparison.failed:
        where = f"on an example of {elements_of(runs.example):,} elements"
        yield Omitted.SIZES(f"{where}, {share:.0%} of the result was judged, its first and last slices among them")
    # Where shapes vary, the small examples show whether a kernel does the work.
    alone = runs.example.domain.has_fixed_shapes or not runs.example.sizes
    if not first.launches or (alone and not runs.compiled and same_without_launches(runs) == runs.promised):
        yield Fallback()


def _unwritten(runs: Runs) -> Problem | None:
    """A sample of slices could miss them, so all elements are searched for one poison, and then for the other."""
    results = {name: x for name, x in runs.first.tensors().items() if x.numel() and not x.is_complex()}
    suspects = {name: found for name, x in results.items() if (found := _holds(x, POISONS[0])).any()}
    again = runs.run(poison=POISONS[1]).tensors() if suspects else {}
    for name, found in suspects.items():
        if (
            name in again
            and again[name].shape == found.shape
            and (found := found & _holds(again[name], POISONS[1])).any()
        ):
            at = torch.unravel_index(found.flatten().view(torch.uint8).argmax(), found.shape)
            message = f"no program writes {int(found.count_nonzero()):,} of the {found.numel():,} elements of {name}"
            message += f", from element {[int(x) for x in at]} on; they hold what torch.empty left in memory"
            problem = Problem(Kind.UNINITIALIZED, Severity.FAIL, message, subject=name)
            return None if problem.kind in runs.contract.waive else problem
    return None


def _holds(tensor: torch.Tensor, poison: int) -> torch.Tensor:
    whole = bits(tensor)
    return whole == torch.full((whole.itemsize,), poison, dtype=torch.uint8).view(whole.dtype).item()


def _windows(example: Example) -> Iterator[Example]:
    """Its first and its last corner, and then each dimension whole beside a few indices of the others."""
    sizes, domain = example.sizes, example.domain
    wanted = [{name: min(size, _SMALL_SIZE) for name, size in sizes.items()}]
    wanted += [{name: size if name == kept else min(size, _FEW) for name, size in sizes.items()} for kept in sizes]
    for small in (project(domain, each) for each in wanted if each):
        if small and largest_tensor(domain, small) <= _SMALL_ELEMENTS:
            last = {name: max(sizes[name] - size, 0) for name, size in small.items()}
            with copies_on(torch.device("cpu")):
                windows = [with_sizes(example, small, starts) for starts in (last, None)]
            yield from filter(None, windows)


class _LargeRuns(Runs):
    """No run looks for races, and none comes before the card's."""

    roughly: tuple[Remark, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.setup.has_gpu

    @property
    def compiled(self) -> bool:
        return self.on_gpu and is_compiled(self.contract.function)

    def run(self, example: Example | None = None, **options: Any) -> Outcome:
        simulated = not self.on_gpu and options.get("without_launches") is None
        with intercept_launches(_refuse_if_slow) if simulated else nullcontext():
            options["races"] = False
            return super().run(example, **options)

    def compare(self, outcome: Outcome) -> Comparison:
        return self.expected.compare(outcome, self._appeal)

    def _appeal(self, name: str, tensor: torch.Tensor, outcome: Outcome, judgement: Judgement) -> Judgement:
        """The twin cannot run at this size. Where roundings are granted, only an error far past them fails."""
        if not is_in_question(tensor, judgement) or not self._has_granted_roundings:
            return judgement
        if failure := far_off(self.expected, name, tensor, outcome):
            return failure
        share = widest_share(self.expected, tensor)
        overall = self.expected.judge(name, tensor, outcome, tolerance=Rms(share))
        if overall.verdict is Ruling.FAIL or self.example.domain.has_fixed_shapes:
            why = "the example is too large to tell whether granted roundings explain that"
            return replace(judgement, verdict=Ruling.UNCHECKED, message=f"{judgement.message}, but {why}")
        held = f"at production sizes, {name} was held only to an RMS error of {share:.2g}"
        self.roughly += (Omitted.VALUES(f"{held}, since the kernel has granted roundings"),)
        return overall

    @cached_property
    def _has_granted_roundings(self) -> bool:
        dots = any(launch.dots for launch in self.first.launches)
        if not (dots or self.contract.grant or half_of(self.example.tensors.values())):
            return False
        with copies_on(torch.device("cpu")), suppress(Rejected, CannotWiden, StopIteration):
            small = Runs(self.setup, Expected(self.contract, next(_windows(self.example))))
            if small.first.error is None and small.first.launches == self.first.launches and small.comparison.judged:
                return bool(SecondOpinion(small.specimen()).granted)
        return True


def _refuse_if_slow(call: LaunchCall, proceed: Callable[[], None]) -> None:
    """The first program shows at once what the launch would cost."""
    if call.programs < _MANY_PROGRAMS or describe(call.kernel).atomics:
        return proceed()
    with launch_settings(programs=lambda _: [0]), launch_reports() as reports:
        proceed()
    if (seconds := math.ceil(reports[-1].work * call.programs / WORK_PER_SECOND)) > _SECONDS_A_LAUNCH:
        why = f"a launch of {call.kernel.name} would take the CPU device about {seconds:,} s"
        raise TooCostly(f"{why}, and the limit at this size is {_SECONDS_A_LAUNCH} s; a GPU has no such limit")
    with launch_settings(programs=lambda _: range(1, call.programs)):
        proceed()
