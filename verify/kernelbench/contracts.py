"""A solution's contracts: it stands beside its task's model, at each of the sizes that were chosen for it."""

import hashlib
import math
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from verify.base.memory import memory_capped
from verify.base.nested import leaves
from verify.base.targets import nearest_target
from verify.device import Device, cpu_device, open_device
from verify.errors import UsageError
from verify.fuzz.checks.overflow.ends import at_the_ends, ends
from verify.fuzz.checks.overflow.wraps import LARGE, untouched
from verify.fuzz.entry.series import Series, Whereabouts
from verify.fuzz.inputs.dtypes import bits, plain_copy
from verify.fuzz.model.call import Call
from verify.fuzz.model.contract import KEEPABLE, Contract, make_contract
from verify.fuzz.running.arena import POISONS, Arena
from verify.fuzz.running.problems import Problem, summary
from verify.fuzz.running.remarks import Remark
from verify.fuzz.store.folder import portable
from verify.fuzz.store.saved import load_case
from verify.kernelbench.isolation import Isolation, generators_seeded, isolation_of
from verify.kernelbench.scaling import MOST, USUAL, Choice, Scaler, Trial, choose_sizes, numbers_relied_on
from verify.kernelbench.task import Sizes, TaskFile, constructed
from verify.kernelbench.weights import Form, Pairing, Renamed, pair_weights
from verify.project.loading import find_name, import_file, split_target
from verify.results.codec import DecodeError, decode, encode
from verify.results.kernels import Finding, Omission
from verify.results.verdicts import Omitted
from verify.run import Context, WorkerSpoiled

_SEED = 42  # of the first weights and inputs; the check draws others
_ROUGHLY = 0.02  # of the largest result
_MOST_WEIGHTS, _BYTES_FOR_MODELS = 2**26, 2**31  # at the task's own size, where they are real
_MOST_NAMES = 6  # in the note on what a solution changes


@dataclass(frozen=True)
class _Recipe:
    """What a saved case holds, to make its contract again."""

    name: str
    file: str
    task: str
    sizes: dict[str, int]
    dtypes: list[str] | None


def solution_contract(
    context: Context, name: str, file: str, task: str, sizes: Sizes, dtypes: list[str] | None
) -> Contract:
    """The device must be active."""
    both = models(context.path(file), TaskFile(context.path(task)), sizes, open_device())
    # The name keeps the saved failures of each size apart.
    named = f"{name} at {_label(sizes)}" if sizes else name
    options: dict[str, Any] = {"name": named, "like": [Call(*both.inputs)], "dtypes": dtypes, "gradients": False}
    recipe = encode(_Recipe(name, file, task, dict(sizes), dtypes))
    contract = make_contract(both.solution, both.reference, None, **options)
    omissions = [Omitted.NO_GRADIENT("gradients were not checked, since KernelBench asks for none")]
    return replace(
        contract,
        file=file,
        recipe={"kernelbench": recipe},
        omissions=omissions,
        torch_blocks=True,
        keep=[each for each in KEEPABLE if each != "contexts"],
        infers=False,
    )


def saved_solution(context: Context, file: str, function: str | None, reference: str | None) -> Contract:
    """The contract of a saved case, for `replay`. `function` may name another solution of the same task."""
    if reference:
        raise UsageError("the reference of a KernelBench case is its task, so it takes no --reference")
    try:
        recipe = decode(_Recipe, load_case(context.path(file)).header.terms["kernelbench"], "kernelbench")
    except DecodeError as error:
        raise UsageError(f"{file} is damaged: {error}") from None
    solution = split_target(function)[0] if function else recipe.file
    return solution_contract(context, recipe.name, solution, recipe.task, recipe.sizes, recipe.dtypes)


def _label(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


@dataclass(frozen=True)
class Models:
    solution: torch.nn.Module  # it has the names and the values of the reference's state
    reference: torch.nn.Module
    inputs: list[Any]
    pairing: Pairing


def models(file: Path, task: TaskFile, sizes: Sizes, device: Device) -> Models:
    """Raises what the solution's constructor raises. The device must be active."""
    return _beside(file, task, *_task_alone(task, sizes), device)


def _beside(
    file: Path, task: TaskFile, module: ModuleType, reference: torch.nn.Module, inputs: list[Any], device: Device
) -> Models:
    isolation, model = isolation_for(file, task), solution_class(file, task)

    def make(*arguments: Any) -> torch.nn.Module:
        with isolation.solution_running():
            return model(*arguments).to(device.torch_device)

    solution = constructed(make, module, _SEED)
    pairing = pair_weights(solution, reference)
    return Models(Renamed(solution, reference, pairing, device.torch_device, isolation), reference, inputs, pairing)


def isolation_for(file: Path, task: TaskFile) -> Isolation:
    return isolation_of(file.resolve(), task.file.resolve())


def solution_class(file: Path, task: TaskFile) -> Any:
    """The task must have been loaded. Raises UsageError."""
    with isolation_for(file, task).solution_running():
        return find_name(import_file(file), "ModelNew")


def _task_alone(task: TaskFile, sizes: Sizes) -> tuple[ModuleType, torch.nn.Module, list[Any]]:
    torch.manual_seed(_SEED)  # the file itself may draw
    module = task.load(sizes)
    reference = constructed(module.Model, module, _SEED).cpu()
    torch.manual_seed(_SEED)
    return module, reference, [each.cpu() if isinstance(each, torch.Tensor) else each for each in module.get_inputs()]


def task_digest(task: TaskFile, sizes: Sizes) -> str:
    """Of the task's own inputs and what it makes of them, or of the error that it raises."""
    try:
        with generators_seeded(_SEED):
            _, reference, inputs = _task_alone(task, sizes)
            tensors = [*leaves(inputs, torch.Tensor), *_results(reference, inputs, torch.device("cpu"))]
    except Exception as error:
        return type(error).__name__
    return hashlib.sha256(b"".join(bits(plain_copy(each)).numpy().tobytes() for each in tensors)).hexdigest()


def at_its_own_size(file: Path, scaler: Scaler, target: str) -> list[Remark]:
    """The only size at which a solution owes anything, and mostly one that only untouched memory can hold."""
    task, own = scaler.task, scaler.footprint(scaler.own)
    if own is None or math.isinf(own.work) or sum(map(math.prod, own.weights)) > _MOST_WEIGHTS:
        return [Omitted.SIZES("the task's own sizes were not tried, since its weights or inputs would fill the memory")]

    def inputs() -> list[Any]:
        torch.manual_seed(_SEED)
        return list(map(_hollow, forms))

    with cpu_device(target=nearest_target(target)):
        try:
            with memory_capped(_BYTES_FOR_MODELS):
                module = task.load({})
                with torch.device("cpu" if sum(map(math.prod, own.inputs)) <= LARGE else "meta"):
                    forms = module.get_inputs()
                both = _beside(file, task, module, constructed(module.Model, module, _SEED), [], open_device())
        except (Exception, SystemExit) as error:
            return [Omitted.SIZES(f"the task's own sizes were not tried: making the models raised {summary(error)}")]
        return list(at_the_ends(both.solution, both.reference, inputs, "the task's own sizes"))


def _hollow(form: Any) -> Any:
    """An input without values becomes zeros, and if it is a float, has values like `torch.rand`'s at its ends."""
    if not isinstance(form, torch.Tensor) or not form.is_meta:
        return form.clone() if isinstance(form, torch.Tensor) else form
    tensor = untouched(form.shape, form.dtype) if form.numel() else torch.zeros(form.shape, dtype=form.dtype)
    for end in ends(tensor) if form.is_floating_point() else ():
        end.copy_(torch.rand(end.shape))
    return tensor


def rough_trial(file: Path, task: TaskFile, sizes: Sizes, device: Device) -> Trial:
    """One run on the task's own kind of input and its first weights. It only helps to choose sizes."""
    try:
        both = models(file, task, sizes, device)
        # Unwritten memory may still hold the task's own result, from an earlier run with this seed.
        with Arena(device.torch_device, POISONS[1], guard=0):
            got = _results(both.solution, both.inputs, device.torch_device)
    except (AssertionError, NotImplementedError, ValueError):
        return Trial.REFUSES
    except (Exception, SystemExit):
        _require_a_working_gpu(device)
        return Trial.BREAKS
    expected = _results(both.reference, both.inputs, torch.device("cpu"))
    return Trial.AGREES if len(got) == len(expected) and all(map(_is_near, got, expected)) else Trial.DIFFERS


def _results(model: torch.nn.Module, inputs: list[Any], device: torch.device) -> list[torch.Tensor]:
    copies = [each.to(device, copy=True) if isinstance(each, torch.Tensor) else each for each in inputs]
    with torch.no_grad():
        return [each.cpu().double() for each in leaves(model(*copies), torch.Tensor)]


def _is_near(got: torch.Tensor, expected: torch.Tensor) -> bool:
    allowed = _ROUGHLY * float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return got.shape == expected.shape and torch.allclose(got, expected, 0, allowed + 1e-6, equal_nan=True)


def _require_a_working_gpu(device: Device) -> None:
    try:
        if device.kind == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise WorkerSpoiled(str(error)) from error


def solution_series(
    context: Context, device: Device, heading: dict[str, Any], lost: list[Sizes], task: str, **_: Any
) -> Series:
    """The sizes at which a solution gets a contract. `lost` are those at which a trial took a worker down."""
    return _Opener(context, device, heading).open(task, lost)


class _Opener:
    def __init__(self, context: Context, device: Device, heading: dict[str, Any]) -> None:
        self._context, self._device, self._heading = context, device, heading
        self._file = context.path(heading["file"])

    def open(self, task_file: str, lost: list[Sizes]) -> Series:
        self._say(f"the task {task_file} by itself")
        try:
            scaler = Scaler(TaskFile(self._context.path(task_file)))
        except UsageError as error:
            return self._ended(Omitted.NO_EXAMPLES(str(error)))
        small = scaler.shrunk(USUAL)
        digest = partial(task_digest, scaler.task, small) if scaler.work(small) <= MOST else str
        untouched = digest()
        self._say("the import of the solution", in_solution=True)
        try:
            solution_class(self._file, scaler.task)
        except UsageError as error:
            return self._cannot_import(error)
        self._say(f"the task {task_file} by itself")

        @cache
        def attempt(values: tuple[int, ...]) -> Trial:
            sizes = _changed(scaler, dict(zip(scaler.own, values, strict=True)))
            if sizes in lost:
                return Trial.BREAKS
            self._say(f"a first run at {_label(sizes) or 'its own sizes'}", dict(sizes), in_solution=True)
            trial = rough_trial(self._file, scaler.task, sizes, self._device)
            self._say(f"the task {task_file} by itself")
            return trial

        choice = choose_sizes(scaler, numbers_relied_on(self._file), lambda sizes: attempt(tuple(sizes.values())))
        if not choice.sizes:
            message = f"the task is too large: it accepts no sizes with work below {MOST:,} elements"
            return self._ended(Omitted.TOO_LARGE(message))
        series = self._series(scaler, choice)
        if series.recipes:
            attempt(tuple(choice.sizes[0].values()))
            # Some changes cannot be undone, such as a kernel registered in place of torch's own.
            if untouched != digest() == digest():
                message = "the solution changes its task, whose inputs or results are others once the solution has run"
                return self._ended(Omitted.OTHER_CODE(message))
        if series.recipes and scaler.own not in choice.sizes:
            self._add_own_size(scaler, series, lost)
        if changed := ", ".join(list(isolation_for(self._file, scaler.task).changed)[:_MOST_NAMES]):
            series.notes.append(f"the solution changes {changed}; that held for its own code, and not for the task")
        return series

    def _add_own_size(self, scaler: Scaler, series: Series, lost: list[Sizes]) -> None:
        if scaler.own in lost:
            series.omissions.append(Omitted.SIZES("a run at the task's own sizes took its process down"))
            return
        self._say("a run at the task's own sizes", dict(scaler.own))
        for each in at_its_own_size(self._file, scaler, self._device.target):
            if isinstance(each, Omission):
                series.omissions.append(each)
            elif isinstance(each, Problem):
                message, location = (portable(text, self._context) for text in (each.message, each.location))
                series.findings.append(Finding(str(each.kind), str(each.severity), message, each.shown, "", location))

    def _series(self, scaler: Scaler, choice: Choice) -> Series:
        self._say("the constructor of ModelNew", in_solution=True)
        try:
            both = models(self._file, scaler.task, choice.sizes[0], self._device)
        except (Exception, SystemExit) as error:
            message = f"making ModelNew raised {type(error).__name__}: {error}"
            if choice.doubt:
                return self._ended(Omitted.REQUIRED(f"{choice.doubt}; {message}"))
            return self._failed(message, error)
        if both.pairing.lacking and both.pairing.spare:
            message = (
                f"the task's {', '.join(both.pairing.lacking)} could not be told among the solution's "
                f"{', '.join(both.pairing.spare)}; give them the task's names and shapes"
            )
            return self._ended(Omitted.UNJUDGED(message))
        scaled = [name for name in scaler.own if any(sizes[name] != scaler.own[name] for sizes in choice.sizes)]
        labels = [_label({name: sizes[name] for name in scaled}) or "the task's own" for sizes in choice.sizes]
        recipes = [(label, {"sizes": _changed(scaler, x)}) for x, label in zip(choice.sizes, labels, strict=True)]
        renamed = [str(pair) for pair in both.pairing.pairs if pair.ours != pair.theirs or pair.form is not Form.SAME]
        notes = [f"the solution's {', '.join(renamed)}"] if renamed else []
        if kept := {name: scaler.own[name] for knob in choice.kept for name in knob}:
            notes.append(f"the solution agrees with the task only with {_label(kept)} as the task has it")
        shapes = [list(each.shape) for each in both.inputs if isinstance(each, torch.Tensor)]
        signature = ", ".join(" ".join(map(str, shape)) for shape in shapes)
        unrun = {name: scaler.own[name] for name in scaled if scaler.own not in choice.sizes}
        omissions = list(_left_out(both.pairing, unrun))
        return Series(self._heading | {"signature": signature}, recipes, choice.doubt, omissions=omissions, notes=notes)

    def _cannot_import(self, error: UsageError) -> Series:
        """What this machine lacks, such as a package or a compiler for CUDA, is no fault of the solution."""
        cause = error.__cause__
        if cause is None or isinstance(cause, ImportError | OSError) or b"triton" not in self._file.read_bytes():
            return self._ended(Omitted.NO_EXAMPLES(str(error)))
        return self._failed(str(error), cause)

    def _ended(self, why: Omission) -> Series:
        return Series(self._heading, omissions=[why])

    def _failed(self, message: str, error: BaseException) -> Series:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f"{self._heading['file']}:{each.lineno}" for each in frames if Path(each.filename) == self._file.resolve()
        ]
        finding = Finding("exception", "fail", message, location=lines[-1] if lines else "")
        return Series(self._heading, findings=[finding])

    def _say(self, text: str, sizes: dict[str, int] | None = None, in_solution: bool = False) -> None:
        self._context.attempt(text, encode(Whereabouts(self._heading, in_solution, sizes)))


def _changed(scaler: Scaler, sizes: Sizes) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size != scaler.own[name]}


def _left_out(pairing: Pairing, own: Sizes) -> Iterator[Omission]:
    if own:
        yield Omitted.SIZES(f"the task's own sizes were too large to run whole: {_label(own)}")
    if pairing.lacking:
        yield Omitted.STATE(f"the solution has nothing that stands for the task's {', '.join(pairing.lacking)}")
    if pairing.spare:
        yield Omitted.STATE(
            f"these parameters are the solution's alone, and were not varied: {', '.join(pairing.spare)}"
        )
