"""Each element's distance from the truth, and how much of it is allowed."""

import math

import torch
from torch import Tensor

from verify.fuzz.contract import Close, Ulp
from verify.fuzz.oracle.dtypes import DOUBLE, SINGLE, is_float, is_fp8, ulp
from verify.fuzz.oracle.noise import finite

_MARGIN = 3  # a budget is this many times the largest deviation among the samples
_FLOOR = 0.8  # the samples reach at least this share of the last step's amplitude, so it need not be sampled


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
    if gap.sum().isnan():
        agree = (values == truth) | (values.isnan() & truth.isnan())
        gap.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)
    return gap


class Budget:
    """The budgets of one output in `dtype`. They only ever grow, so an element that has passed stays passed."""

    def __init__(self, truth: Tensor, dtype: torch.dtype, exact: bool, tolerance: Ulp | Close | None = None) -> None:
        self.truth = truth
        self.dtype = dtype
        self.deviation = torch.zeros(len(truth), dtype=torch.float64)
        self.spacing = ulp(truth, dtype) if is_float(dtype) else None
        self.precision = DOUBLE if dtype == torch.float64 else SINGLE
        self._fixed = self._allowance(exact, tolerance)

    def _allowance(self, exact: bool, tolerance: Ulp | Close | None) -> Tensor | float:
        if isinstance(tolerance, Close):
            return finite(self.truth.double().abs()) * tolerance.rtol + tolerance.atol
        if self.spacing is None:
            return 0.0
        spacing = self.spacing.nan_to_num(posinf=0.0)
        if tolerance is not None:
            return spacing.mul_(tolerance.bound)
        if exact:
            return 0.0
        # A whole step of fp8 is an eighth of the value or more, so only the nearest value will do.
        return spacing.mul_(0.5 if is_fp8(self.dtype) else 1.0).add_(self.precision.tiny)

    def start_from(self, amplitude: Tensor) -> None:
        self.deviation = amplitude * _FLOOR

    def widen(self, sample: Tensor) -> None:
        torch.maximum(self.deviation, distance(sample, self.truth), out=self.deviation)

    def sizes(self, at: Tensor | slice = slice(None)) -> Tensor:
        fixed = self._fixed[at] if isinstance(self._fixed, Tensor) else self._fixed
        return (self.deviation[at] * _MARGIN).add_(fixed)

    def is_wide(self) -> Tensor:
        return self.deviation * _MARGIN > self.truth.double().abs().clamp_(min=self.precision.tiny)

    def covers(self, got: Tensor, at: Tensor, truth: Tensor | None = None) -> Tensor:
        """Which of the elements `at` are within their budget of the truth, or of a better truth for them."""
        got, sizes = got[at], self.sizes(at)
        truth = self.truth[at] if truth is None else truth
        within = distance(got, truth) <= sizes
        if self.spacing is None:
            return within
        within |= distance(got, truth.to(self.dtype).double()) == 0
        largest = torch.finfo(self.dtype).max
        reach = truth * got.sign() + sizes
        if is_fp8(self.dtype):  # some formats have no infinity, and a GPU's casts saturate
            return (
                within | ((got.abs() >= largest) & (reach >= largest)) | (got.isnan() & (truth.abs() + sizes > largest))
            )
        flushed = (got == 0) & (truth.abs() < self.precision.tiny / 2)
        return within | flushed | (got.isinf() & (reach >= min(largest, self.precision.huge)))
