"""One run of a reference, written down so that it can be run again in other arithmetic.

A slot is one storage and a ref is a view of it. View ops therefore leave no trace on the tape, and aliases behave
in a replay as they did in the run. The only step that writes to an existing slot is a copy.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from verify.oracle.tape.convolution import quicker
from verify.oracle.tape.rules import OpKind

Layout = tuple[torch.Size, tuple[int, ...], int]  # shape, strides, offset


class Grade(IntEnum):
    """How far a value depends on rounding."""

    EXACT = 0
    DECIDED = 1  # only through a comparison or the like, which a near-tie can flip
    ROUNDED = 2


@dataclass(eq=False, slots=True)
class Slot:
    dtype: torch.dtype
    layout: Layout
    nbytes: int
    constant: Tensor | None = None  # what it holds at first, if no step makes it
    is_input: bool = False
    is_random: bool = False
    grade: Grade = Grade.EXACT
    viewed: bool = False  # some ref has another layout, so a replay must keep the strides
    overwritten: bool = False

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Ref:
    slot: Slot
    dtype: torch.dtype
    layout: Layout
    grade: Grade  # the slot's grade when the ref was taken
    whole: bool = True
    conjugated: bool = False
    negated: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.layout[0]


@dataclass(eq=False, slots=True)
class Step:
    op: Any
    name: str
    kind: OpKind
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[Ref]
    writes: list[Ref | None]
    inside: str = ""  # the composite op that this step is a part of
    backward: bool = False
    in_place: bool = False
    other_args: list[Any] | None = None  # with the scalars rounded as a kernel might round them instead

    def arguments(self, read: Callable[[Ref], Tensor], other: bool = False) -> tuple[list[Any], dict[str, Any]]:
        args = substitute(self.other_args if other and self.other_args else self.args, Ref, read)
        return args, dict(zip(self.kwargs, substitute(self.kwargs.values(), Ref, read), strict=True))

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        return quicker(self.op, args)(*args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return next(ref.dtype for ref in self.writes if ref is not None)

    @property
    def shape(self) -> torch.Size:
        return next(ref.shape for ref in self.writes if ref is not None)


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    inputs: list[Slot] = field(default_factory=list)
    results: list[Ref] = field(default_factory=list)  # of the forward pass
    incoming: dict[Slot, Ref] = field(default_factory=dict)  # where the backward pass starts, and from which results
    is_random: bool = False
    escapes: dict[bool, str] = field(default_factory=dict)  # what the tape misses, by whether in the backward pass
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # where it was recorded
    largest: int = 0  # no slot has more elements


def substitute(args: Iterable[Any], kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> list[Any]:
    """An op's arguments, with `change` applied to those of type `kind`, also inside lists and tuples."""
    changed = []
    for arg in args:
        if isinstance(arg, kind):
            arg = change(arg)
        elif type(arg) in (list, tuple):
            arg = type(arg)(substitute(arg, kind, change))  # x[0, 0] is not x[[0, 0]]
        changed.append(arg)
    return changed


def as_list(result: Any) -> list[Any]:
    """An op's results."""
    return list(result) if isinstance(result, tuple | list) else [result]


class SlotMemory:
    """The contents of the slots during one replay. `load` gives a constant slot's first contents."""

    def __init__(self, load: Callable[[Slot], Tensor]) -> None:
        self._load = load
        self._values: dict[Slot, Tensor] = {}

    def read(self, ref: Ref) -> Tensor:
        view = self._view(ref)
        if ref.conjugated:
            view = view.conj_physical()
        return view.neg() if ref.negated else view

    def write(self, step: Step, ref: Ref, value: Tensor) -> None:
        slot = ref.slot
        if step.in_place:
            overlaps = step.reads[0].slot is slot
            self._view(ref).copy_(value.clone() if overlaps else value)
        elif value.shape != ref.shape:
            raise ShapeChanged(step.name)
        elif self._needs_own_storage(step, slot, value):
            storage = value.new_zeros(slot.size)
            self._values[slot] = storage.as_strided(*slot.layout).copy_(value)
        else:
            self._values[slot] = value

    def release(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._values.pop(slot, None)

    @staticmethod
    def _needs_own_storage(step: Step, slot: Slot, value: Tensor) -> bool:
        # A cast hands its operand on as it is, which is safe as long as neither side is written to.
        if step.kind is OpKind.CAST and (slot.overwritten or step.reads[0].slot.overwritten):
            return True
        return slot.viewed and (value.stride(), value.storage_offset()) != slot.layout[1:]

    def _view(self, ref: Ref) -> Tensor:
        slot = ref.slot
        base = self._values.get(slot)
        if base is None:
            base = self._load(slot)
            base = self._values[slot] = base.clone() if slot.overwritten else base
        if ref.whole:
            return base
        if ref.dtype.is_complex != slot.dtype.is_complex:
            flat = base.as_strided((slot.size,), (1,), 0)
            base = torch.view_as_real(flat) if flat.is_complex() else _as_complex(flat)
        return base.as_strided(*ref.layout)


class ShapeChanged(RuntimeError):
    """A step whose result's shape depends on values, such as `nonzero`, gave another shape than it did in the run."""


def _as_complex(flat: Tensor) -> Tensor:
    return torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
