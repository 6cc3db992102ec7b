"""What the failing examples share, as in "only when n is not a multiple of 32".

A clause is stated only if it holds for every failing example that was seen, and the shrunk example stops failing
when it is made untrue.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from verify.fuzz.findings.shrinking import with_dtype, with_sizes
from verify.fuzz.inputs.case import Case, refilled
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.layouts import CONTIGUOUS, Layout
from verify.fuzz.inputs.shapes import largest_tensor, project
from verify.fuzz.inputs.values import NORMAL, Fill

_BLOCKS = [2**power for power in range(1, 13)]
_LARGEST_PROBE = 2**17  # elements
_SMALLEST_THRESHOLD = 9  # below it, a least failing size says more about the values than about the kernel
_MOST_NAMED = 4


@dataclass
class Traits:
    """The distinct traits of the examples that failed for one cause, in bounded memory."""

    dtypes: set[str] = field(default_factory=set)
    sizes: set[tuple[tuple[str, int], ...]] = field(default_factory=set)
    layouts: dict[str, set[str]] = field(default_factory=dict)
    values: dict[str, set[str]] = field(default_factory=dict)
    incoming: set[str] = field(default_factory=set)
    tuning: set[bool] = field(default_factory=set)

    def add(self, case: Case) -> None:
        self.dtypes.add(case.dtype)
        if len(self.sizes) < 1000:
            self.sizes.add(tuple(case.sizes.items()))
        for name, argument in case.arguments.items():
            self.layouts.setdefault(name, set()).add(argument.layout_name)
            self.values.setdefault(name, set()).add(argument.fill.values)
        self.incoming.add(case.incoming.name)
        self.tuning.add(case.launching.tuning)

    def absorb(self, other: "Traits") -> None:
        for name in ("dtypes", "sizes", "incoming", "tuning"):
            getattr(self, name).update(getattr(other, name))
        for name in other.layouts:
            self.layouts[name] |= other.layouts[name]
            self.values[name] |= other.values[name]

    def sizes_of(self, name: str) -> set[int]:
        return {size for sizes in self.sizes for other, size in sizes if other == name}


class Explainer:
    """`fails` tries an example, and adds it to `traits` if it fails. It gives None for one that could not be tried."""

    def __init__(self, domain: Domain, case: Case, traits: Traits, fails: Callable[[Case], bool | None]) -> None:
        self.domain, self.case, self.traits, self.fails = domain, case, traits, fails

    def explain(self, config: str) -> str:
        """`config` is the autotune config that the shrunk example ran, if any."""
        sizes = [clause for name in self.case.sizes for clause in self._size(name)]
        clauses = [
            *self._dtype(),
            *sizes,
            *self._unequal(),
            *self._layouts(),
            *self._values(),
            *self._launching(config),
        ]
        return f"only when {' and '.join(clauses)}" if clauses else ""

    def _passes(self, case: Case | None) -> bool:
        return case is not None and self.fails(case) is False

    def _sized(self, **changes: int) -> Case | None:
        wanted = self.case.sizes | changes
        limit = max(_LARGEST_PROBE, largest_tensor(self.domain, self.case.sizes))
        if project(self.domain, wanted) != wanted or largest_tensor(self.domain, wanted) > limit:
            return None
        return with_sizes(self.domain, self.case, wanted)

    def _dtype(self) -> Iterator[str]:
        others = [dtype for dtype in self.domain.dtypes if dtype not in self.traits.dtypes]
        if len(self.traits.dtypes) > 1 and "float32" in self.traits.dtypes:
            return  # a fault of precision or range would spare the widest dtype, or show in it alone
        if sum(self._passes(with_dtype(self.domain, self.case, dtype)) for dtype in others):
            yield f"the dtype is {_either(self.traits.dtypes)}"

    def _size(self, name: str) -> Iterator[str]:
        size = self.case.sizes[name]
        if size < 2 and self.traits.sizes_of(name) == {size} and self._passes(self._sized(**{name: 2})):
            yield f"{name} is {size}"
            return
        common = math.gcd(*self.traits.sizes_of(name), _BLOCKS[-1])
        if common >= 8 and all(self._passes(self._sized(**{name: size + more})) for more in (1, common // 2)):
            yield f"{name} is a multiple of {common:,}"
        least = size == min(self.traits.sizes_of(name)) and size >= max(_SMALLEST_THRESHOLD, common + 1)
        if least and self._passes(self._sized(**{name: size - 1})):
            yield f"{name} is above {size - 1:,}"
        for block in _BLOCKS:
            if any(failing % block == 0 for failing in self.traits.sizes_of(name)):
                continue
            multiples = [(size // block + more) * block for more in (1, 2, 3)]
            if all(self._passes(self._sized(**{name: multiple})) for multiple in multiples):
                beyond = self._sized(**{name: multiples[0] + size})
                if beyond is not None and self.fails(beyond):  # or else larger sizes simply pass
                    yield f"{name} is not a multiple of {block:,}" if block > 2 else f"{name} is odd"
                return
        powers = [2 ** (size.bit_length() + more) for more in (0, 1, 3)]
        never_a_power = all(failing.bit_count() > 1 for failing in self.traits.sizes_of(name))
        if never_a_power and all(self._passes(self._sized(**{name: power})) for power in powers):
            yield f"{name} is not a power of two"

    def _unequal(self) -> Iterator[str]:
        names = list(self.case.sizes)
        for first, second in ((a, b) for at, a in enumerate(names) for b in names[at + 1 :]):
            if any(sizes.get(first) == sizes.get(second) for sizes in map(dict, self.traits.sizes)):
                continue
            larger = max(self.case.sizes[first], self.case.sizes[second], 2)
            swapped = self._sized(**{first: self.case.sizes[second], second: self.case.sizes[first]})
            self._passes(swapped)  # if it fails too, the traits then hold both orders
            if all(self._passes(self._sized(**dict.fromkeys((first, second), size))) for size in (larger, larger + 1)):
                orders = {dict(sizes).get(first, 0) > dict(sizes).get(second, 0) for sizes in self.traits.sizes}
                relation = "differs from" if len(orders) > 1 else "is above" if True in orders else "is below"
                yield f"{first} {relation} {second}"

    def _layouts(self) -> Iterator[str]:
        for name, layouts in self.traits.layouts.items():
            suspect = CONTIGUOUS in self.domain.layouts(name) and CONTIGUOUS not in layouts
            if suspect and self._passes(self.case.with_arguments(name, layout=Layout())):
                yield f"the layout of {name} is {_either(layouts)}"
        suspect = CONTIGUOUS not in self.traits.incoming and self.case.wants_gradients
        if suspect and self._passes(replace(self.case, incoming=Layout())):
            yield f"the layout of the incoming gradient is {_either(self.traits.incoming)}"

    def _values(self) -> Iterator[str]:
        for name, classes in self.traits.values.items():
            if NORMAL not in classes and self._passes(refilled(self.domain, self.case, name, Fill())):
                named = (
                    _either(classes)
                    if len(classes) <= _MOST_NAMED
                    else f"unusual, such as {self.case.arguments[name].fill.values}"
                )
                yield f"the values of {name} are {named}"

    def _launching(self, config: str) -> Iterator[str]:
        launching = self.case.launching
        if launching.specialised and self._passes(self.case.launched(specialised=False)):
            yield "Triton specialises on arguments that equal 1 or divide by 16"
        if config and self.traits.tuning == {True} and self._passes(self.case.launched(tuning=False)):
            yield "the call autotunes, which runs the kernel more than once"
        elif config and self.traits.tuning == {False} and self._passes(self.case.launched(tuning=True)):
            yield "the autotuner has already chosen its config"
        if config and any(self._passes(self.case.launched(config=launching.config + step)) for step in (1, -1)):
            yield f"the autotuner picks certain configs, such as {config}"


def _either(names: set[str]) -> str:
    *others, last = sorted(names)
    return f"{', '.join(others)} or {last}" if others else last
