"""Makes a failing example as small and plain as it can be while it fails for the same cause.

It works on the tensors themselves: a smaller example is a window of the larger one, so the values that matter stay.
Each try may cost a compile, which is why the tries are few and directed.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from verify.fuzz.inputs.case import Case, refilled, resized, with_values
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.drawing import Undrawable
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, FLOATS, differences, dtype_name
from verify.fuzz.inputs.layouts import Layout
from verify.fuzz.inputs.shapes import project
from verify.fuzz.inputs.signature import ANY_RANK
from verify.fuzz.inputs.values import NORMAL, Fill

_BLOCKS = (16, 32, 128, 1024)
_READABLE = 32  # elements; up to here the values themselves are made simple


class Shrinker:
    def __init__(self, domain: Domain, case: Case, fails: Callable[[Case], bool], tries: int) -> None:
        self.domain, self.case, self.fails, self.tries = domain, case, fails, tries

    def shrink(self, main_dtype: str) -> Case:
        self._launching()
        self._layouts()
        self._sizes()
        self._dtype(main_dtype)
        self._classes()
        self._params()
        self._sizes()  # what one dimension lost may let another lose more
        self._layouts()
        self._numbers()
        return self.case

    def _take(self, candidate: Case | None) -> bool:
        if candidate is None or self.tries <= 0:
            return False
        self.tries -= 1
        if failed := self.fails(candidate):
            self.case = candidate
        return failed

    def _launching(self) -> None:
        for name in ("specialised", "tuning", "config"):
            if value := getattr(self.case.launching, name):
                self._take(self.case.launched(**{name: type(value)()}))
        if self.case.wants_gradients and not self._take(self.case.with_arguments(requires_grad=False)):
            self._take(replace(self.case, incoming=Layout()))

    def _layouts(self) -> None:
        for name, argument in self.case.arguments.items():
            plainest = Layout(self.domain.layouts(name)[0])
            if argument.layout.name != plainest.name and plainest.conform(argument.data) is argument.data:
                candidate = self.case.with_arguments(name, layout=plainest)
                if argument.layout_name == plainest.name:
                    self.case = candidate
                else:
                    self._take(candidate)

    def _sizes(self) -> None:
        for name in sorted(self.case.sizes, key=self.case.sizes.__getitem__, reverse=True):
            if not (self._cut(name, 1) or self._cut(name, 2)):
                remainders = {self.case.sizes[name] % block for block in _BLOCKS} - {1, 2}
                any(self._cut(name, size) for size in sorted(remainders))  # whole blocks often play no part
                self._trim(name)
        batch = [name for name in self.case.sizes if name.startswith(ANY_RANK)]
        while batch and len(batch) - 1 in self.domain.ranks and self._drop_axis(batch.pop()):
            pass

    def _drop_axis(self, name: str) -> bool:
        sizes = {other: size for other, size in self.case.sizes.items() if other != name}
        return self._take(with_sizes(self.domain, self.case, sizes))

    def _trim(self, name: str) -> None:
        """Halves while a half fails, then bisects for the least that does."""
        step = self.case.sizes[name] // 2
        while step and self.tries > 0:
            cut = self._cut(name, self.case.sizes[name] - step)
            step = min(step, self.case.sizes[name] // 2) if cut and step * 2 >= self.case.sizes[name] else step // 2
        while self._cut(name, self.case.sizes[name] - 1) and self.case.sizes[name] < _READABLE:
            pass

    def _cut(self, name: str, size: int) -> bool:
        """Keeps the first `size` indices of a dimension, or else the last."""
        old = self.case.sizes[name]
        sizes = project(self.domain, self.case.sizes | {name: size}) if 0 < size < old else None
        if sizes is None or sizes[name] >= old:
            return False
        return any(
            self._take(with_sizes(self.domain, self.case, sizes, {name: start})) for start in (0, old - sizes[name])
        )

    def _dtype(self, main_dtype: str) -> None:
        if self.case.dtype != main_dtype:
            self._take(with_dtype(self.domain, self.case, main_dtype))

    def _classes(self) -> None:
        for name, argument in self.case.arguments.items():
            if argument.fill.values != NORMAL:
                self._take(refilled(self.domain, self.case, name, Fill(seed=argument.fill.seed)))

    def _params(self) -> None:
        with suppress(Undrawable):
            for name, value in self.domain.draw_params(self.case.sizes, seed=None).items():
                if repr(value) != repr(self.case.params[name]):
                    self._take(replace(self.case, params=self.case.params | {name: value}))

    def _numbers(self) -> None:
        """Brings a small tensor's values towards 1 by powers of ten, and rounds them to few digits."""
        for name, argument in self.case.arguments.items():
            if dtype_name(argument.raw.dtype) not in FLOATS or not 0 < argument.raw.numel() <= _READABLE:
                continue
            for power in (8, 4, 2, 1, 1):
                values = self.case.arguments[name].raw.double()
                peak = values.nan_to_num(0, 0, 0).abs().max()
                if peak > 10**power or 0 < peak < 0.1 ** (power + 1):
                    self._revalue(name, values * 10.0 ** (-power if peak > 1 else power))
            values = self.case.arguments[name].raw.double()
            any(self._revalue(name, values.clone().apply_(partial(_rounded, digits=digits))) for digits in (1, 2, 4))

    def _revalue(self, name: str, values: torch.Tensor) -> bool:
        argument, operand = self.case.arguments[name], self.domain.operands[name]
        raw = values.to(argument.raw.dtype)
        if not differences(raw, argument.raw).any():
            return True
        held = raw.double()
        low, high = (
            (-math.inf if operand.min is None else operand.min),
            (math.inf if operand.max is None else operand.max),
        )
        if (
            (held.isfinite() != values.isfinite()).any()
            or ((held < low) | (held > high)).any()
            or operand.below is not None
        ):
            return False
        changed = with_values(self.domain, name, argument, raw)
        return self._take(replace(self.case, arguments=self.case.arguments | {name: changed}))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def with_sizes(domain: Domain, case: Case, sizes: dict[str, int], starts: dict[str, int] | None = None) -> Case | None:
    try:
        return resized(domain, case, sizes, starts)
    except Undrawable:
        return None


def with_dtype(domain: Domain, case: Case, dtype: str) -> Case:
    """The same values where the new dtype holds them, or else values of the same class."""
    result = replace(case, dtype=dtype)
    for name, argument in case.arguments.items():
        if domain.operands[name].dtype is None:
            cast = argument.raw.to(getattr(torch, dtype))
            if differences(cast.to(argument.raw.dtype), argument.raw).any():
                result = refilled(domain, result, name, argument.fill, dtype)
            else:
                result = replace(result, arguments=result.arguments | {name: with_values(domain, name, argument, cast)})
            if dtype not in DIFFERENTIABLE:
                result = result.with_arguments(name, requires_grad=False)
    return result
