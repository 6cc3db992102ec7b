"""Each element's distance from the truth, and how much of it is allowed."""

import math

import torch
from torch import Tensor

from verify.fuzz.contract import Close, Ulp
from verify.fuzz.oracle.dtypes import DOUBLE, SINGLE, is_float, is_fp8, ulp
from verify.fuzz.oracle.noise import finite

_MARGIN = 3  # a budget is this many times the largest deviation among the samples
_FLOOR = 0.8  # the samples reach this share of the last step's amplitude, so that much is granted without them


def elements(tensor: Tensor, as_float: bool) -> Tensor:
    """A flat tensor in float64 or int64. A complex number is two elements."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.float64 if as_float else torch.int64).reshape(-1)


def distance(values: Tensor, truth: Tensor) -> Tensor:
    """Zero only where they agree, as two NaNs do, and infinite where they disagree about NaN or infinity."""
    if not truth.is_floating_point():
        return (values.double() - truth.double()).abs_().clamp_(min=1).mul_(values != truth)
    gap = (values - truth).abs_()
    if math.isnan(gap.sum()):
        agree = (values == truth) | (values.isnan() & truth.isnan())
        gap.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)
    return gap


class Budget:
    """The budgets of one output in `dtype`. They only ever grow, so an element that has passed stays passed."""

    def __init__(self, truth: Tensor, dtype: torch.dtype, exact: bool, tolerance: Ulp | Close | None) -> None:
        self.dtype = dtype
        self.precision = DOUBLE if dtype == torch.float64 else SINGLE
        self.spacing = ulp(truth, dtype) if is_float(dtype) else None
        self.spread = torch.zeros(len(truth), dtype=torch.float64)  # the part that comes from the samples
        self._truth = truth
        self._exact = exact and tolerance is None
        self._fixed = self._allowance(tolerance)

    def _allowance(self, tolerance: Ulp | Close | None) -> Tensor:
        if isinstance(tolerance, Close):
            return finite(self._truth.double().abs()) * tolerance.rtol + tolerance.atol
        if self.spacing is None or self._exact:
            return torch.zeros(1, dtype=torch.float64).expand(len(self._truth))
        spacing = self.spacing.nan_to_num(posinf=0.0)
        if tolerance is not None:
            return spacing.mul_(tolerance.bound)
        # A whole step of fp8 is an eighth of the value or more, so only the nearest value will do.
        return (spacing.mul_(0.5) if is_fp8(self.dtype) else spacing).add_(self.precision.tiny)

    def start_from(self, amplitude: Tensor) -> None:
        self.spread = amplitude * (_MARGIN * _FLOOR)

    def widen(self, sample: Tensor) -> None:
        self.spread.clamp_(min=distance(sample, self._truth).mul_(_MARGIN))

    def sizes(self, at: Tensor | None = None) -> Tensor:
        return self.spread + self._fixed if at is None else self.spread[at] + self._fixed[at]

    def forgives(self, got: Tensor, truth: Tensor, sizes: Tensor) -> Tensor:
        """Which results are right although they are far from the truth, because the dtype's range ends there."""
        if self.spacing is None:
            return got == truth
        forgiven = distance(got, truth.to(self.dtype).double()) == 0
        if self._exact:
            return forgiven
        largest = torch.finfo(self.dtype).max
        reach = truth * got.sign() + sizes
        if is_fp8(self.dtype):  # some formats have no infinity, and a GPU's casts saturate
            return forgiven | ((got.abs() >= largest) & (reach >= largest))
        flushed = (got == 0) & (truth.abs() < self.precision.tiny / 2)
        return forgiven | flushed | (got.isinf() & (reach >= min(largest, self.precision.huge)))
