"""The runs of one example on one device. A check asks for as many as it needs."""

import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from verify.base.targets import nearest_target
from verify.compat.torch_autograd import has_no_formula
from verify.compat.torch_inductor import compiling_watchably
from verify.device import Device, compiling_on_the_host, cpu_device
from verify.device.card.kept import kept_tensors_fetched
from verify.device.faults import DeviceFault, NotModelled
from verify.device.steering import Steering, TooCostly
from verify.errors import UsageError, is_harness_error
from verify.fuzz.inputs.dtypes import differences, readable
from verify.fuzz.inputs.example import Example
from verify.fuzz.model.contract import Contract
from verify.fuzz.model.kinds import NO_GRADIENT, Kind, Severity
from verify.fuzz.model.observations import MPMATH
from verify.fuzz.running.arena import GUARD_BYTES, POISONS, Arena
from verify.fuzz.running.draws import allow_for_draws
from verify.fuzz.running.execution import Course, Outcome, after_name, execute
from verify.fuzz.running.problems import Problem, problem_from, stop_if_fatal, summary
from verify.fuzz.running.reference import Comparison, Expected
from verify.fuzz.running.roughly import far_off, is_in_question
from verify.fuzz.running.widened import Appeal, specimen_of
from verify.oracle.judgement import Judgement, Ruling
from verify.results.kernels import Limit, Omission
from verify.results.verdicts import Omitted
from verify.twin.machine.sites import CannotWiden
from verify.twin.questions.specimen import Specimen

# For one launch: on an example that can be made smaller, on any other, and on sizes that the contract insists on.
THRIFTY_SECONDS, _USUAL_SECONDS, _PATIENT_SECONDS = 1.5, 30, 100


@dataclass(frozen=True)
class Setup:
    """What all examples of a kernel share."""

    contract: Contract
    device: Device
    in_function: Callable[[bool], None] = lambda running: None  # told when the function under test starts and ends
    threads: int = field(default_factory=torch.get_num_threads)  # the caller's, for examples of production size

    @property
    def has_gpu(self) -> bool:
        return self.device.torch_device.type == "cuda"

    @contextmanager
    def cpu_device(self, races: bool = False, reverse: bool = False) -> Iterator[None]:
        card, order = nearest_target(self.device.target), "reverse" if reverse else "forward"
        kept = kept_tensors_fetched(onto_the_card=False) if self.has_gpu else nullcontext()
        with kept, cpu_device(checks=races, order=order, target=card):
            yield

    def gpu(self) -> AbstractContextManager[None]:
        return kept_tensors_fetched(onto_the_card=True) if self.has_gpu else self.device.activate()


@dataclass
class Runs:
    setup: Setup
    expected: Expected
    extras: Collection[str] = ()
    thrifty: bool = False  # the first run raises TooCostly if a smaller example would show as much
    simulated: "Runs | None" = None  # on a GPU: the same example on the CPU device, where it ran first
    omissions: list[Omission] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    waived: list[Problem] = field(default_factory=list)  # a fault that the first run was taken past
    compiled_on_the_host: bool = False  # with no GPU, the function's only kernels are those that `torch.compile` makes

    def __post_init__(self) -> None:
        self.contract, self.example = self.setup.contract, self.expected.example
        self.first = self._first_run()
        runs = weakref.proxy(self)  # a cycle would keep every example's tensors until the next collection
        self.appeal = Appeal(self.expected, self.example, lambda: runs.run_for_the_twin())

    @property
    def on_gpu(self) -> bool:
        return self.simulated is not None

    @property
    def compiled(self) -> bool:
        """Whether `torch.compile` makes kernels here, which the CPU device never saw."""
        return self.simulated is not None and self.simulated.first.uncompiled

    @cached_property
    def comparison(self) -> Comparison:
        """Of the first run, which must have ended without an error."""
        return self.compare(self.first)

    @cached_property
    def promised(self) -> set[str]:
        """The names of the results. An in-place operand that the reference leaves alone is only scratch space."""
        scratch = set(map(after_name, self.first.after_forward)) - self.comparison.judgements.keys()
        return self.first.tensors().keys() - scratch

    def compare(self, outcome: Outcome) -> Comparison:
        has_grants = self.compiled and any(launch.dots for launch in outcome.launches)
        plain = self.expected.compare(outcome, self._undecided if has_grants else self.appeal)
        return allow_for_draws(
            self.expected, outcome, plain, lambda fixed: Appeal(fixed, self.example, self.run_for_the_twin)
        )

    def _undecided(self, name: str, tensor: torch.Tensor, outcome: Outcome, judgement: Judgement) -> Judgement:
        """A `tl.dot` has granted roundings, which only the twin could tell from a fault."""
        if not is_in_question(tensor, judgement):
            return judgement
        if self.example.ordinary and (failure := far_off(self.expected, name, tensor, outcome)):
            return failure
        why = "granted roundings may explain that, and the twin cannot follow torch.compile"
        return replace(judgement, verdict=Ruling.UNCHECKED, message=f"{judgement.message}, but {why}")

    @property
    def twins_home(self) -> "Runs":
        """The widened twin needs no GPU, and on the CPU device it has no tensors to copy."""
        return self.simulated if self.simulated is not None and self.simulated.first.error is None else self

    def run_for_the_twin(self) -> Outcome:
        if self.compiled:
            raise CannotWiden("kernels that torch.compile made")
        return self.twins_home.run()

    def specimen(self) -> Specimen:
        """This example as the widened twin is asked about it. Call it after `compare`."""
        return specimen_of(self.expected, self.example, self.first, self.run_for_the_twin)

    def varied(self, example: Example) -> "Runs":
        """The runs of another example on the same device. Raises Rejected."""
        expected = Expected(self.contract, example, MPMATH in self.extras)
        simulated = self.simulated and Runs(self.setup, expected, self.extras)  # the twin must see this example too
        return Runs(self.setup, expected, self.extras, simulated=simulated)

    def run(
        self,
        example: Example | None = None,
        *,
        poison: int = POISONS[0],
        reverse: bool = False,
        races: bool = False,
        backward: bool = True,
        thrifty: bool = False,
        without_launches: int | None = None,
        course: Course | None = None,
    ) -> Outcome:
        """One more run, of this example or another. Raises CudaFault, and if `thrifty`, TooCostly.

        With `without_launches`, no kernel runs, and fresh integer tensors hold that number.
        """
        example, device = example or self.example, self.setup.device
        sizes = example.sizes.values() if thrifty and example.sizes != example.domain.own_sizes else ()
        skipped = None if without_launches is None else len(self.first.launches)
        seconds = THRIFTY_SECONDS if thrifty else _PATIENT_SECONDS if example.exact_sizes else _USUAL_SECONDS
        steering = Steering(example.launching, seconds, sizes, skipped, simulated=not self.on_gpu)
        if self.on_gpu:
            active, arena = self.setup.gpu(), Arena(device.torch_device, poison, GUARD_BYTES, without_launches)
            if self.compiled:
                active, arena.places_only = compiling_watchably(self.contract.function), True
        else:
            active = self.setup.cpu_device(races, reverse)
            arena = Arena(torch.device("cpu"), poison, 0, without_launches, marks=self.setup.has_gpu)
        self.setup.in_function(True)
        with active, compiling_on_the_host() if self.compiled_on_the_host else nullcontext():
            outcome = execute(
                self.contract, example, arena, steering, backward and self.contract.accept is None, course
            )
        if outcome.error is not None:
            stop_if_fatal(outcome.error)
        self.setup.in_function(False)
        if isinstance(outcome.error, UsageError) or (thrifty and isinstance(outcome.error, TooCostly)):
            raise outcome.error
        return outcome

    def _first_run(self) -> Outcome:
        course = Course(traced=not self.on_gpu)
        outcome = self.run(races=True, thrifty=self.thrifty, course=course)
        if outcome.uncompiled and not (outcome.launches or outcome.error or self.setup.has_gpu):
            self.compiled_on_the_host = True
            compiled = self.run(races=True, thrifty=self.thrifty)  # Dynamo would compile what follows the lines, too
            # What Inductor cannot write for CPU tensors says nothing about its code for a GPU.
            self.compiled_on_the_host = compiled.error is None or isinstance(compiled.error, DeviceFault)
            if self.compiled_on_the_host:
                outcome = replace(compiled, trace=outcome.trace)
            elif compiled.error is not None:
                self.omissions.append(Omitted.CHECK(f"torch.compile failed for CPU tensors: {summary(compiled.error)}"))
        if outcome.error is not None and self._lacks_autograd(outcome):
            asked, self.example = self.example, self.example.with_arguments(requires_grad=False)
            error, outcome = outcome.error, self.run(races=True, thrifty=self.thrifty, course=course)
            if outcome.error is None and asked.ordinary:
                why = f"gradients were not checked: asking for them raises {summary(error)}"
                self.omissions.append(Omitted.NO_GRADIENT(why))
                self.limits.append(NO_GRADIENT)
        fault = outcome.error
        if isinstance(fault, DeviceFault) and fault.kind == Kind.RACE:
            unwatched = self.run(course=course)
            if unwatched.error is not None:  # a store that overruns its row meets a neighbour before the tensor's end
                return unwatched
            if Kind.RACE in self.contract.waive:  # the values are still to be judged
                self.waived.append(problem_from(fault, outcome.in_backward))
                return unwatched
        return outcome

    def _lacks_autograd(self, outcome: Outcome) -> bool:
        """Whether the error may only say that the function is not made to be differentiated."""
        error, domain = outcome.error, self.example.domain
        if (
            error is None
            or isinstance(error, DeviceFault | NotModelled | TooCostly)
            or is_harness_error(error)
            or not self.example.wants_gradients
        ):
            return False
        if domain.own_sizes is not None and domain.gradients_promised:
            return False  # the contract or the user's own call asks for gradients
        if outcome.in_backward:
            return has_no_formula(error) or not outcome.custom_backward
        frames = traceback.extract_tb(error.__traceback__)
        return all(frame.filename != torch.autograd.function.__file__ for frame in frames)


def first_change(first: Outcome, second: Outcome, names: Collection[str] | None = None) -> tuple[str, str] | None:
    """The first tensor that differs between two runs, and how."""
    others = second.tensors()
    for name, old in first.tensors().items():
        if names is not None and name not in names:
            continue
        new = others.get(name)
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            return name, "its shape or dtype differs"
        if where := difference(old, new):
            return name, where
    return None


def difference(old: torch.Tensor, new: torch.Tensor) -> str:
    """The first element in which two tensors of one form differ, in words. Empty if there is none."""
    if not (differ := differences(old, new)).any():
        return ""
    index = tuple(differ.nonzero()[0].tolist())
    place = f"element {list(index)}" if index else "it"
    values = " or ".join(f"{readable(tensor)[index].item():.9g}" for tensor in (old, new))
    return f"{place} is {values} ({int(differ.sum())} of {differ.numel()} elements differ)"


def new_failure(runs: Runs, outcome: Outcome) -> Problem | None:
    """Other bits are no failure while they are within budget. A waived kind stays waived, whatever its cause.

    A run that cannot be judged, though the first could, is no success either.
    """
    if outcome.error is not None:
        problems = [problem_from(outcome.error, outcome.in_backward)]
    else:
        problems = runs.compare(outcome).problems if first_change(runs.first, outcome, runs.promised) else []
    failures = [x for x in problems if x.severity is Severity.FAIL and x.kind not in runs.contract.waive]
    known = {x.symptom for x in runs.comparison.problems}
    doubts = [x for x in problems if x.severity is Severity.UNCHECKED and x.symptom not in known]
    return next(iter(failures + doubts), None)
