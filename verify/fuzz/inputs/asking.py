"""Asks the reference about an example call in other sizes, values and dtypes. Inference rests on its answers."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from verify.base.memory import memory_capped
from verify.base.nested import leaves
from verify.compat.torch_operators import OperatorMode
from verify.compat.torch_unchecked import ShapesChecked
from verify.device.steering import Steering, TooCostly
from verify.fuzz.inputs.calling import call_on, for_reference, overwritten
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, bits, differences, dtype_name
from verify.fuzz.inputs.example import Argument, Example, given_example
from verify.fuzz.inputs.modules import FUNCTION, REFERENCE
from verify.fuzz.inputs.sequences import COUNTS, INDEX_DTYPES, OFFSETS, Cut, Slot, cuts_in, is_running_total
from verify.fuzz.model.contract import Contract, Dim
from verify.fuzz.model.signature import Signature, Sizes, fixed_axes, shape_of, size_of

Change = Callable[[torch.Tensor], torch.Tensor]

CLEARLY = 16  # elements; fewer may be sorted, or all 0 or 1, by chance
_SECONDS = 5  # for a launch of the function
SMALL_CALL = 2**18  # elements of a tensor
# Questions are counted and not timed, so that every process infers the same.
_MOST_QUESTIONS, _MOST_ELEMENTS = 1000, 2**27
_SPARE_BYTES, _BYTES_AN_ELEMENT = 2**31, 64  # a reference that gathers can make gigabytes of small operands


@dataclass(frozen=True)
class Shapes:
    """A guess at how the sizes of a call hang together."""

    axes: Mapping[str, tuple[str, ...]]  # of each tensor
    at: Mapping[str, int] = field(default_factory=dict)  # sizes, as small as may be, that the reference takes
    own: Mapping[str, int] = field(default_factory=dict)  # those of the call
    sized: Mapping[str, str] = field(default_factory=dict)  # as in `Domain`
    dims: Mapping[str, Dim] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    outputs: list[torch.Tensor]
    written: dict[str, torch.Tensor]
    cut_short: int = 0  # slices

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.outputs, *self.written.values()]

    @property
    def non_finite(self) -> int:
        return sum(int((~x.double().isfinite()).sum()) for x in self.tensors if x.is_floating_point())

    def same(self, other: "Answer | None") -> bool:
        return (
            other is not None
            and [(x.shape, x.dtype) for x in self.tensors] == [(x.shape, x.dtype) for x in other.tensors]
            and not any(differences(a, b).any() for a, b in zip(self.tensors, other.tensors, strict=True))
        )


class Unsure(Exception):
    """Why the shapes of a call cannot be varied."""


class Asker:
    """`domain` is that of the call as it is given. The tensors in `held` keep their shapes and values."""

    def __init__(self, contract: Contract, domain: Domain, held: Collection[str]) -> None:
        self.contract, self.domain, self.held = contract, domain, held
        self.tensors = {name: x.data for name, x in domain.given.items() if name not in domain.state_operands}
        self.as_given = Shapes({name: fixed_axes(x.shape) for name, x in self.tensors.items()})
        self._questions = self._elements = 0
        self._params: dict[str, Any] = {}

    @cached_property
    def cuts(self) -> dict[str, Cut]:
        found = cuts_in(self.tensors, self.held)
        return {name: cut for name, cut in found.items() if cut.way != COUNTS or cut.leader or self._may_be_long(name)}

    def _may_be_long(self, name: str) -> bool:
        """Lengths that fill a pool add up to its size too, but each must fit into a row of a table."""
        if not self.is_small(self.as_given, {}):
            return True

        def one_long(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([x.sum()[None] - x[1:].clamp(max=1).sum(), x[1:].clamp(max=1)]).to(x.dtype)

        given, long = self.ask(self.as_given), self.ask(self.as_given, changes={name: one_long})
        return not (given and long and long.cut_short > given.cut_short == 0)

    @cached_property
    def totals(self) -> set[str]:
        """The running totals from zero that end at no axis."""
        free = (name for name in self.tensors if name not in self.held and name not in self.cuts)
        return {name for name in free if is_running_total(name, self.tensors[name])}

    @property
    def is_spent(self) -> bool:
        return self._questions > _MOST_QUESTIONS

    def ask(
        self, shapes: Shapes, sizes: Sizes | None = None, changes: Mapping[str, Change] | None = None
    ) -> Answer | None:
        """None if the reference raises, or has been asked enough. `sizes` are laid over the guess's own."""
        sizes = {**shapes.at, **(sizes or {})}
        wanted = {name: shape_of(axes, sizes) for name, axes in shapes.axes.items()}
        self._questions += 1
        elements = sum(map(math.prod, wanted.values()))
        reference = self.contract.reference
        if reference is None or self.is_spent or self._elements + elements > _MOST_ELEMENTS:
            return None
        self._elements += elements
        try:
            with memory_capped(_SPARE_BYTES + _BYTES_AN_ELEMENT * elements):
                return self._answer(reference, shapes, sizes, wanted, changes or {})
        except Exception:  # whatever the cause, the reference does not take this call
            return None

    def _answer(
        self,
        reference: Callable[..., Any],
        shapes: Shapes,
        sizes: dict[str, int],
        wanted: Mapping[str, tuple[int, ...]],
        changes: Mapping[str, Change],
    ) -> Answer:
        resized = any(shape != self.tensors[name].shape for name, shape in wanted.items())
        data = {name: given.data for name, given in self.domain.given.items()}
        data |= {name: self._values(name, shapes, sizes) for name in wanted if resized and name not in self.held}
        data |= {name: change(data[name]) for name, change in changes.items()}
        signature = Signature(tuple(fixed_axes(x.shape) for x in data.values()))
        domain = replace(self.domain, signature=signature, sized=shapes.sized, params=self.contract.params)
        self._params = domain.draw_params(sizes, 0, self._params)
        # A module's large weights are not copied for every question. They are compared with nothing either.
        shared = {name: x for name, x in data.items() if name in domain.state_operands and x.numel() > SMALL_CALL}
        arguments = {name: Argument(x, x) for name, x in data.items() if name not in shared}
        example = Example(domain, domain.own_dtype, sizes, arguments, self._params)
        copies = {name: x.clone() for name, x in example.tensors.items()}
        with for_reference(example), torch.no_grad(), ShapesChecked(), _Slices() as slices:
            result = call_on(reference, REFERENCE, example, copies | shared)
        written = {name: copies[name] for name in overwritten(example, copies) if name in wanted}
        return Answer(_tensors_in(result), written, slices.cut_short)

    def needs(self, name: str) -> bool:
        """Whether the function's results for the call hang on this tensor's values. It runs on the CPU device."""
        example = given_example(replace(self.domain, params=self.contract.params, own_sizes={}), 0, gradients=False)

        def run(change: Change) -> Answer:
            copies = {x: change(y) if x == name else y.clone() for x, y in example.tensors.items()}
            with for_reference(example), torch.no_grad(), Steering(example.launching, _SECONDS).applied():
                result = call_on(self.contract.function, FUNCTION, example, copies)
            return Answer(_tensors_in(result), {x: y for x, y in copies.items() if x != name})

        with suppress(Exception, TooCostly):  # the run itself reports whatever is wrong with the call
            first, changed, again = run(torch.clone), run(disturbed), run(torch.clone)
            return first.same(again) and not first.same(changed)
        return False

    def _values(self, name: str, shapes: Shapes, sizes: Sizes) -> torch.Tensor:
        """A window of the sample, or integers that are valid in any sizes."""
        sample, shape = self.tensors[name], shape_of(shapes.axes[name], sizes)
        if (cut := self.cuts.get(name)) and cut.slot:
            count, (other, axis) = shape[0] - (cut.way == OFFSETS), cut.slot
            edges = torch.arange(count + 1) * shape_of(shapes.axes[other], sizes)[axis] // count
            return cut.of(edges).to(sample.dtype)
        if sample.dtype in INDEX_DTYPES:
            # A softmax over one key would hide what the keys do.
            value = 2 if is_length(name) or name in self.totals else int(name in self._not_all_zero)
            return self.filled(name, value)(sample.new_empty(shape))
        window = bits(sample)[tuple(map(slice, shape))]
        for axis, size in enumerate(shape):
            if size > window.shape[axis]:
                window = window.index_select(axis, torch.arange(size) % window.shape[axis])
        window = window.contiguous().view(sample.dtype)
        if dtype_name(sample.dtype) in DIFFERENTIABLE and window.numel() and window.min() == window.max():
            return window + disturbed(window).abs() / 200  # one value throughout would hide what the others do
        return window

    @cached_property
    def _not_all_zero(self) -> set[str]:
        return {name for name, x in self.tensors.items() if x.dtype in INDEX_DTYPES and bits(x).any()}

    def ignores(self, shapes: Shapes, name: str) -> bool:
        """Whether the tensor's values have no bearing on the results."""
        if name in self.cuts:
            return False
        is_index = self.tensors[name].dtype in INDEX_DTYPES
        changes = [*(self.filled(name, value) for value in range(3)), _alternating] if is_index else [disturbed]
        answers = ((others, self.ask(shapes, changes=others)) for others in self.surroundings(shapes, shapes.at, name))
        return self.ask(shapes) is not None and all(
            answer.same(self.ask(shapes, changes=others | {name: change}))
            for others, answer in answers
            if answer is not None
            for change in changes
        )

    def surroundings(self, shapes: Shapes, sizes: Sizes, name: str) -> list[dict[str, Change]]:
        """Choices of made-up values for the other integers, of which the first changes nothing.

        Equal indices, or sequences of one token, hide what a query or a length does.
        """
        others = [x for x, y in self.tensors.items() if y.dtype in INDEX_DTYPES and x != name and x not in self.held]
        if not others or all(shape_of(shapes.axes[x], sizes) == y.shape for x, y in self.tensors.items()):
            return [{}]
        cuts = {x: (cut, self.size(shapes, cut.slot)) for x, cut in self.cuts.items() if x in others and cut.slot}
        in_one: dict[str, Change] = {x: partial(_in_one, cut, size_of(size, sizes)) for x, (cut, size) in cuts.items()}
        indices = [x for x in others if x not in self.totals and x not in cuts]
        varied = [in_one | dict.fromkeys(indices, partial(_two_or_three, axis)) for axis in (-1, 0)]
        longest = {
            x: self.filled(x, int(self.tensors[x].max())) for x in indices if is_length(x) and self.tensors[x].numel()
        }
        return [{}, *varied, *[longest] * bool(longest)]

    def filled(self, name: str, value: int) -> Change:
        """A running total still starts at zero."""

        def change(x: torch.Tensor) -> torch.Tensor:
            x = torch.full_like(x, value)
            return x.index_fill(0, torch.arange(len(x))[:1], 0) if name in self.totals else x

        return change

    def size(self, shapes: Shapes, slot: Slot) -> str:
        return shapes.axes[slot[0]][slot[1]]

    def is_small(self, shapes: Shapes, sizes: Sizes) -> bool:
        return all(math.prod(size_of(axis, sizes) for axis in axes) <= SMALL_CALL for axes in shapes.axes.values())


def as_code(body: str, *names: str) -> Callable[..., torch.Tensor]:
    """A `prepare` that knows its source, so that the printed contract is the very one that ran."""
    source = f"lambda {', '.join(['x', *names])}: {body}"
    function = eval(source, {"torch": torch})  # only the harness's own text, and the names of dimensions and operands
    function.source = source
    return function  # type: ignore[no-any-return]


class Uses(OperatorMode):
    """What the reference does with its indices."""

    assigns = adds = searches = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        accumulates = "index_put" in name and len(args) > 3 and args[3]
        self.adds |= bool(accumulates) or name.rstrip("_") in ("index_add", "scatter_add", "scatter_reduce")
        self.assigns |= name.rstrip("_") in ("index_put", "index_copy", "scatter")
        self.searches |= name in ("searchsorted", "bucketize")
        return func(*args, **(kwargs or {}))


class _Slices(TorchFunctionMode):
    """Counts the slices that reach past a tensor's end, which torch cuts short without a word."""

    cut_short = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = [x for x in (args[1] if type(args[1]) is tuple else args[1:2]) if x is not None]
            dots = next((at for at, part in enumerate(parts) if part is ...), len(parts))
            pairs = [*zip(parts[:dots], args[0].shape, strict=False)]
            pairs += zip(parts[:dots:-1], args[0].shape[::-1], strict=False)
            self.cut_short += sum(type(x) is slice and x.stop is not None and bool(x.stop > n) for x, n in pairs)
        return func(*args, **(kwargs or {}))


def _tensors_in(result: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(x) for x in leaves(result) if isinstance(x, torch.Tensor | int | float)]


def is_length(name: str) -> bool:
    return "len" in name.lower() or "seqused" in name


def filled_with(value: float) -> Change:
    return lambda x: torch.full_like(x, value)


def _alternating(x: torch.Tensor) -> torch.Tensor:
    return (1 - torch.arange(x.numel()) % 2).view(x.shape).to(x.dtype)


def _in_one(cut: Cut, total: int, x: torch.Tensor) -> torch.Tensor:
    """The first sequence has every token."""
    return cut.of(torch.arange(len(x) + (cut.way != OFFSETS)).clamp(max=1) * total).to(x.dtype)


def _two_or_three(axis: int, x: torch.Tensor) -> torch.Tensor:
    if not x.dim():
        return x
    return (2 + torch.arange(x.shape[axis]) % 2).to(x.dtype).expand(x.movedim(axis, -1).shape).movedim(-1, axis).clone()


def disturbed(x: torch.Tensor) -> torch.Tensor:
    """Values that stand out from a sample's."""
    if x.is_floating_point():
        return (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) * 200 - 100).to(x.dtype)
    return x ^ True
