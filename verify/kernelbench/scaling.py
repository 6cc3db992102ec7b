"""The sizes at which a solution is checked. What each would cost is found on tensors with no memory.

A solution owes nothing at other sizes than its task's, so one that goes wrong at smaller ones may only have been
written for its own. It is therefore tried once, roughly, before it is checked, and sizes are given back to it until it
agrees with the task. Small sizes hide faults too, so each size is also run as near to its own as can be afforded.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from verify.base.memory import memory_capped
from verify.base.nested import leaves
from verify.compat.torch_operators import OperatorMode
from verify.errors import UsageError
from verify.kernelbench.task import Sizes, TaskFile, whole_number

# Work, in elements: for the sizes that get every class of values, for the long ones, and the most that is run at all.
USUAL, LONG, MOST = 2**18, 2**21, 2**23
_TILING = re.compile(r"block|tile|warps|stages|^b[mnk]$", re.IGNORECASE)
_SMALLEST = 2
_LARGEST_SETTING = 31  # a number up to this that shapes only weights is a setting, such as a convolution's width
_LARGEST_KEPT = 4  # an input's axis up to this is left as it is, such as an image's three colours
_TRIES = 3  # smaller sizes that the model may refuse before a size is left where it is
_BATCH_FIRST = 16
_MULTIPLIES_AN_ELEMENT = 64  # what costs as much to check as one element does
_MOST_STEPS, _STEPS_WHEN_FAR_TOO_LARGE, _FAR_TOO_LARGE = 2000, 200, 2**24  # a step takes up to a millisecond
_SPARE_BYTES = 2**29
_SMALL_ENOUGH_TO_RUN = 2**22
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")

Shapes = tuple[tuple[int, ...], ...]
Knob = tuple[str, ...]  # the names of sizes that move together


@dataclass(frozen=True)
class Footprint:
    inputs: Shapes
    weights: Shapes
    work: float  # in elements: those of the inputs, the weights and every intermediate, and the multiplies


class _Endless(BaseException):
    """Measuring on would take long and change nothing, as in a recurrent net at its own sizes."""


class _WorkMeter(OperatorMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.work, self.steps = torch.device(device), 0.0, 0
        self.constructing, self.needed_values = True, False
        self._seen: dict[object, torch.Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.needed_values = not _NEEDS_VALUES.isdisjoint(op.tags)
        if self.constructing and torch.Tag.data_dependent_output in op.tags and args[0].is_meta:
            return 0  # such as a rate that a constructor reads from a tensor
        self.steps += not self.constructing
        if self.steps > (_STEPS_WHEN_FAR_TOO_LARGE if self.work > _FAR_TOO_LARGE else _MOST_STEPS):
            raise _Endless
        result = self._run(op, args, kwargs | {"device": self.device} if "device" in kwargs else kwargs)
        made = sum(each.numel() for each in leaves(result, torch.Tensor))
        self.work += (
            0 if op.is_view else made + _multiplies(op.overloadpacket.__name__, args, made) / _MULTIPLIES_AN_ELEMENT
        )
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch works shapes out slowly, and a loop asks for the same ones again and again."""
        if self.device.type != "meta" or op.is_view or torch.Tag.pointwise not in op.tags or "out" in kwargs:
            return op(*args, **kwargs)
        key = op, repr(kwargs), *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else repr(x) for x in args)
        if (like := self._seen.get(key)) is None:
            result = op(*args, **kwargs)
            self._seen |= {key: result.detach()} if torch.is_tensor(result) else {}
            return result
        if op.overloadpacket.__name__.endswith("_"):
            return args[0]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _multiplies(name: str, args: Any, made: int) -> int:
    if name in _PRODUCTS:
        return made * args[1 if "add" in name else 0].shape[-1]
    if name == "convolution":
        transposed = args[6]
        return (args[0].numel() if transposed else made) * math.prod(args[1].shape[1:])
    return 0


def footprint(task: TaskFile, sizes: Sizes) -> Footprint:
    """Raises what the task raises at these sizes."""
    # A task may make its inputs where torch does not see it, as in NumPy.
    with memory_capped(_SPARE_BYTES), warnings.catch_warnings(action="ignore"):
        try:
            return _measured(task, sizes, "meta")
        except MemoryError:
            return Footprint((), (), math.inf)


def _measured(task: TaskFile, sizes: Sizes, device: str) -> Footprint:
    with torch.no_grad(), torch.device(device), _WorkMeter(device) as meter:
        module = task.load(sizes)
        inputs, model = module.get_inputs(), module.Model(*module.get_init_inputs())
        given, weights = (
            tuple(tuple(x.shape) for x in leaves(part, torch.Tensor)) for part in (inputs, model.state_dict())
        )
        meter.work = held = sum(map(math.prod, given + weights))
        meter.constructing = False
        try:
            model(*inputs)
        except _Endless:
            return Footprint(given, weights, max(meter.work, _FAR_TOO_LARGE))
        except (RuntimeError, TypeError) as error:
            # A step may need values, as `nonzero` and `numpy()` do, and then only a real run tells.
            if device != "meta" or not (meter.needed_values or isinstance(error, NotImplementedError | TypeError)):
                raise
            if held > _SMALL_ENOUGH_TO_RUN:
                return Footprint(given, weights, max(held, meter.work))
        else:
            return Footprint(given, weights, meter.work)
    return _measured(task, sizes, "cpu")


def smaller(own: int) -> list[int]:
    """Stand-ins for a size, largest first: those with its remainder by a power of two, and its halves.

    So a size that fills whole blocks still does, down to one block, and one with a partial block still has it.
    """
    powers = [2**exponent for exponent in range(1, own.bit_length())]
    sizes = {power + own % power for power in powers} | {own // power for power in powers if own % power == 0}
    return sorted((size for size in sizes if _SMALLEST <= size <= own * 3 // 4), reverse=True)


def _priority(knob: Knob) -> int:
    return _BATCH_FIRST if "batch" in knob[0] else 1


class Scaler:
    def __init__(self, task: TaskFile) -> None:
        self.task, self.own = task, task.own
        try:
            self._own_footprint = footprint(task, self.own)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"the task {task.file} raises {type(error).__name__} by itself: {error}") from None
        self._known: dict[tuple[int, ...], Footprint | None] = {tuple(self.own.values()): self._own_footprint}

    def footprint(self, sizes: Sizes) -> Footprint | None:
        """None if the task's model refuses these sizes."""
        if (key := tuple(sizes.values())) not in self._known:
            try:
                self._known[key] = footprint(self.task, sizes)
            except Exception:
                self._known[key] = None
        return self._known[key]

    def work(self, sizes: Sizes) -> float:
        return found.work if (found := self.footprint(sizes)) else math.inf

    @cached_property
    def knobs(self) -> list[Knob]:
        return list(dict.fromkeys(self._find_knobs()))

    def _find_knobs(self) -> Iterator[Knob]:
        before = self._own_footprint
        for name, own in self.own.items():
            equals = tuple(other for other, size in self.own.items() if size == own)
            for knob in ((name,), equals) if own > _LARGEST_KEPT else ():
                if (sizes := self.lowered(self.own, knob)) and (after := self.footprint(sizes)):
                    shapes_inputs = after.inputs != before.inputs or math.isinf(before.work)
                    if shapes_inputs or (own > _LARGEST_SETTING and after.weights != before.weights):
                        yield knob
                    break

    def lowered(self, sizes: Sizes, knob: Knob) -> dict[str, int] | None:
        """With the knob at a smaller size that the model accepts."""
        below = [size for size in smaller(self.own[knob[0]]) if size < sizes[knob[0]]]
        tries = [{**sizes, **dict.fromkeys(knob, size)} for size in below[:_TRIES]]
        return next(filter(self.footprint, tries), None)

    def shrunk(self, work: float, kept: Collection[Knob] = (), start: Sizes | None = None, even: bool = False) -> Sizes:
        """Sizes that cost no more than `work`, or else the smallest that were found.

        The largest size is lowered first, and a batch before others unless `even`. Sizes that are equal stay equal
        where the model allows it, since a solution may count on a square.
        """
        sizes, fixed = start or self.own, {name for knob in kept for name in knob}
        while self.work(sizes) > work:
            free = [knob for knob in self.knobs if fixed.isdisjoint(knob)]
            ranks = {
                knob: (sizes[knob[0]] * (1 if even else _priority(knob)), sizes[knob[0]], self.own[knob[0]])
                for knob in free
            }
            steps = (
                self.lowered(sizes, moved)
                for knob in sorted(free, key=ranks.__getitem__, reverse=True)
                for moved in (tuple(name for each in free if ranks[each] == ranks[knob] for name in each), knob)
            )
            if (lower := next(filter(None, steps), None)) is None:
                break
            sizes = lower
        return sizes

    def longest(self, knob: Knob, work: float, kept: Collection[Knob], start: Sizes) -> Sizes | None:
        """The knob as near its own size as `work` allows, at the cost of the others. None if it gets no nearer."""
        own = self.own[knob[0]]
        for size in (size for size in (own, *smaller(own)) if size > start[knob[0]]):
            if self.footprint(sizes := {**start, **dict.fromkeys(knob, size)}):
                sizes = {**self.shrunk(work, [knob, *kept], sizes)}
                if self.work(sizes) <= work:
                    return sizes
                start = {**sizes, **dict.fromkeys(knob, start[knob[0]])}  # the others are at their smallest already
        return None


class Trial(Enum):
    """What one plain run of the solution gave."""

    AGREES = auto()
    DIFFERS = auto()
    REFUSES = auto()  # an assertion, or an error such as a check of arguments raises
    BREAKS = auto()


@dataclass
class Choice:
    sizes: list[Sizes] = field(default_factory=list)  # the first is the balanced one; empty if none can be run
    kept: list[Knob] = field(default_factory=list)  # left at the task's own, since the solution needs that
    doubt: str = ""  # why a failure at these sizes would say nothing about the task's own


def choose_sizes(scaler: Scaler, relied_on: Collection[int], attempt: Callable[[Sizes], Trial]) -> Choice:
    """`relied_on` are the numbers that stand in the solution's code."""
    if scaler.work(scaler.own) <= LONG:
        return Choice([scaler.own])
    first = scaler.shrunk(USUAL)
    if scaler.work(first) > MOST:
        return Choice()
    named = [
        knob for knob in scaler.knobs if scaler.own[knob[0]] in relied_on and first[knob[0]] != scaler.own[knob[0]]
    ]
    tried: list[Sizes] = []
    for kept, sizes in _concessions(scaler, first, named):
        if sizes not in tried and scaler.work(sizes) <= MOST:
            tried.append(sizes)
            if attempt(sizes) is Trial.AGREES:
                return Choice([sizes, *_long_ones(scaler, sizes, kept, attempt, {Trial.AGREES})], kept)
    trial, doubt = attempt(first), ""
    if first != scaler.own and trial is Trial.REFUSES:
        doubt = "the solution refuses every smaller size that was tried"
    elif named and not any(all(sizes[knob[0]] == scaler.own[knob[0]] for knob in named) for sizes in tried):
        numbers = " and ".join(dict.fromkeys(f"{scaler.own[knob[0]]:,}" for knob in named))
        doubt = f"the solution goes wrong at smaller sizes, but its code names the task's own {numbers}"
    # The check itself decides: a rough trial also rejects a right result that is ill-conditioned or random.
    long_ones = _long_ones(scaler, first, [], attempt, {Trial.AGREES, Trial.DIFFERS}) if trial is Trial.DIFFERS else ()
    return Choice([first, *long_ones], doubt=doubt)


def _concessions(scaler: Scaler, first: Sizes, named: list[Knob]) -> Iterator[tuple[list[Knob], Sizes]]:
    yield [], first
    yield [], scaler.shrunk(LONG, even=True)  # whole blocks of a larger size
    groups = [[each for each in scaler.knobs if scaler.own[each[0]] == scaler.own[knob[0]]] for knob in scaler.knobs]
    features = scaler.knobs[1:]  # the first is the batch, as a rule
    for kept in filter(
        None, (*([knob] for knob in named), named, *([knob] for knob in scaler.knobs), *groups, features)
    ):
        yield kept, scaler.shrunk(LONG, kept)
    yield list(scaler.knobs), scaler.own


def _long_ones(
    scaler: Scaler, balanced: Sizes, kept: list[Knob], attempt: Callable[[Sizes], Trial], fine: set[Trial]
) -> Iterator[Sizes]:
    found = [balanced]
    for knob in scaler.knobs:
        sizes = scaler.longest(knob, LONG, kept, balanced)
        # If it goes wrong with this size short again, the fault lies in how far the others were lowered.
        if sizes and attempt(sizes) not in fine and attempt(_short_again(scaler, sizes, knob, balanced)) not in fine:
            own = scaler.own[knob[0]]
            equal = [
                each for each in scaler.knobs if (scaler.own[each[0]], balanced[each[0]]) == (own, balanced[knob[0]])
            ]
            others = [each for each in scaler.knobs if each not in equal]
            sizes = scaler.longest(tuple(name for each in equal for name in each), LONG, others, balanced)
        if sizes and sizes not in found:
            found.append(sizes)
            yield sizes


def _short_again(scaler: Scaler, sizes: Sizes, knob: Knob, balanced: Sizes) -> Sizes:
    """Unequal to the other sizes, as it is when long, since a solution may count on a square."""
    others = {sizes[each[0]] for each in scaler.knobs if each != knob}
    for size in reversed(smaller(scaler.own[knob[0]])):
        shorter = {**sizes, **dict.fromkeys(knob, size)}
        if balanced[knob[0]] <= size < sizes[knob[0]] and size not in others and scaler.footprint(shorter):
            return shorter
    return sizes


def numbers_relied_on(file: Path) -> set[int]:
    """The whole numbers that the solution's code can reach, but for block sizes and a copy of the task's inputs."""
    tree = ast.parse(file.read_bytes())
    definitions = [(_defined(statement), statement) for statement in tree.body]
    reached, waiting = [], {"ModelNew"}
    while found := [(names, statement) for names, statement in definitions if names & waiting]:
        definitions = [each for each in definitions if each not in found]
        reached += [statement for _, statement in found]
        waiting = {name for _, statement in found for name in _globals_used(statement)}
    return {number for statement in reached for number in _numbers(statement)}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return _names(statement, ast.Store)


def _globals_used(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ClassDef):
        return {name for part in (*node.bases, *node.body) for name in _globals_used(part)}
    arguments = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return _names(node, ast.Load) - _names(node, ast.Store) - arguments


def _names(node: ast.AST, use: type) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _numbers(node: ast.AST) -> Iterator[int]:
    if (number := whole_number(node)) is not None:
        yield number
    elif not _sets_a_tiling(node):
        for child in ast.iter_child_nodes(node):
            yield from _numbers(child)


def _sets_a_tiling(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return any(map(_TILING.search, _names(node, ast.Store)))
    if isinstance(node, ast.keyword):
        return bool(_TILING.search(node.arg or ""))
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Config")
