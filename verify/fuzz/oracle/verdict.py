"""From a kernel's output and a plan to a verdict."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from verify.fuzz.contract import Close, Ulp
from verify.fuzz.oracle.budget import Budget, distance, elements
from verify.fuzz.oracle.dtypes import DOUBLE, SINGLE, is_double, is_float, is_fp8
from verify.fuzz.oracle.judgement import Judgement, Verdict
from verify.fuzz.oracle.noise import SAMPLES, Sample, finite
from verify.fuzz.oracle.plan import Plan
from verify.fuzz.oracle.replay import Replay

_SMALL = 1 << 14  # up to this many elements a sample is cheap, and is taken just to see how wide the budgets are
_LENIENT_SAMPLES = 12
_REPLAY_ERRORS = (RuntimeError, IndexError, ValueError)


def judge(
    plan: Plan, actual: Tensor, native: Tensor, tf32: bool, tolerance: Ulp | Close | None, mpmath: bool
) -> Judgement:
    if actual.is_complex() != native.is_complex():
        common = torch.promote_types(actual.dtype, native.dtype)
        actual, native = actual.to(common), native.to(common)
    count = actual.numel() * (2 if actual.is_complex() else 1)
    if count == 0:
        return Judgement()
    if plan.is_exact and actual.dtype == native.dtype and _same_bits(actual, native):
        error = (
            0.0 if is_float(actual.dtype) and not any(node.step.dtype != actual.dtype for node in plan.nodes) else None
        )
        return Judgement(elements=count, ulp=error, torch_ulp=error)
    try:
        replay = Replay(plan, tf32)
    except _REPLAY_ERRORS as error:
        return Judgement("unchecked", elements=count, message=f"the reference cannot be replayed in float64: {error}")
    return _Trial(plan, replay, actual, native, tolerance).judge(mpmath)


class _Trial:
    """Holds the elements that have not passed yet, and narrows them down."""

    def __init__(self, plan: Plan, replay: Replay, actual: Tensor, native: Tensor, tolerance: Ulp | Close | None):
        self.plan, self.replay, self.tolerance = plan, replay, tolerance
        self.doubt = plan.doubt
        self.shape = (*actual.shape, 2) if actual.is_complex() else tuple(actual.shape)
        self.dtype = _coarser(actual.dtype, native.dtype)
        self.got, self.native, truth = (self._flat(each) for each in (actual, native, replay.truth))
        self.budget = Budget(truth, self.dtype, plan.is_exact, tolerance)
        if replay.floor is not None and tolerance is None and is_float(actual.dtype):
            self.budget.start_from(
                replay.floor.reshape(-1).repeat_interleave(2) if actual.is_complex() else replay.floor.reshape(-1)
            )
        self.error = distance(self.got, truth)
        self.suspects = (self.error > self.budget.sizes()).nonzero().view(-1)

    def judge(self, mpmath: bool) -> Judgement:
        if self.tolerance is None:
            self._sample()
        else:
            self._acquit()
        judgement = Judgement(elements=len(self.got))
        self._measure(judgement)
        if len(self.suspects):
            self._convict(judgement)
        return judgement

    def _flat(self, tensor: Tensor) -> Tensor:
        return elements(tensor, is_float(self.dtype))

    def _acquit(self) -> None:
        if len(self.suspects):
            self.suspects = self.suspects[~self.budget.covers(self.got, self.suspects)]

    def _widen(self, sample: Sample) -> None:
        try:
            self.budget.widen(self._flat(self.replay.run(sample)))
        except _REPLAY_ERRORS as error:
            self.doubt = self.doubt or f"a near-tie takes the reference down another path ({error})"
        self._acquit()

    def _sample(self) -> None:
        if len(self.suspects) or len(self.got) <= _SMALL:
            self._widen(Sample(0))
        if len(self.suspects):
            self.suspects = self.suspects[distance(self.got[self.suspects], self.native[self.suspects]) > 0]
        for index in range(1, SAMPLES):
            if not len(self.suspects):
                break
            self._widen(Sample(index))

    def _measure(self, judgement: Judgement) -> None:
        budget = self.budget
        wide = budget.is_wide()
        judgement.wide = int(wide.count_nonzero())
        if budget.spacing is None:
            return
        info, size = torch.finfo(self.dtype), budget.truth.abs()
        left_out = wide.logical_or_(size < info.smallest_normal).logical_or_(size > info.max)
        if not left_out.all():
            spacing = budget.spacing.masked_fill(left_out, math.inf)
            judgement.ulp = finite(self.error / spacing).max().item()
            judgement.torch_ulp = finite((self.native - budget.truth).abs_().div_(spacing)).max().item()

    def _convict(self, judgement: Judgement) -> None:
        bad, budget = self.suspects, self.budget
        sizes = budget.sizes(bad)
        failing, excuse = self._excuse(sizes)
        got, truth, error = self.got[bad], budget.truth[bad], self.error[bad]
        excess = (error / sizes.clamp(min=1e-300)).clamp_(max=1e300)
        worst = int((excess.masked_fill(~failing, -1) if failing.any() else excess).argmax())
        verdict: Verdict = "fail" if failing.any() else "warn"
        judgement.verdict = "unchecked" if self.doubt else verdict
        judgement.bad = len(bad)
        judgement.index = tuple(map(int, np.unravel_index(int(bad[worst]), self.shape)))
        judgement.got, judgement.exact, judgement.budget = got[worst].item(), truth[worst].item(), sizes[worst].item()
        judgement.kind = "inaccurate" if error[worst].isfinite() else "special-value"
        judgement.message = _describe(judgement, self.dtype)
        if self.doubt:
            judgement.message += f", but that proves nothing, because {self.doubt}"
        elif verdict == "warn":
            judgement.message += f"; only a warning, because {excuse}"

    def _excuse(self, sizes: Tensor) -> tuple[Tensor, str]:
        """Which of the bad elements fail, and, if none does, why they only warn."""
        bad = self.suspects
        failing = torch.ones(len(bad), dtype=torch.bool)
        for excused, reason in self._excuses(sizes):
            failing &= ~torch.as_tensor(excused)
            if not failing.any():
                return failing, reason
        return failing, ""

    def _excuses(self, sizes: Tensor) -> Iterable[tuple[Tensor | bool, str]]:
        if self.plan.only_moves:
            return
        inputs = [slot.constant for slot in self.plan.inputs if slot.constant is not None and is_float(slot.dtype)]
        for unusual in filter(None, map(_unusual_value, inputs)):
            yield True, f"an input holds {unusual}"
        if not is_float(self.dtype):
            return
        bad, budget = self.suspects, self.budget
        got, truth = self.got[bad], budget.truth[bad]
        overflowed = truth if is_fp8(self.dtype) else truth.to(self.dtype)
        yield ~got.isfinite() & ~overflowed.isfinite(), "neither is finite"
        if any(elements(each, True).isinf().any() for each in inputs):
            yield truth.isnan(), "the result is undefined for an infinite input"
        if self.tolerance is not None or self.plan.is_exact:
            return
        row = self.shape[-1] if self.shape else 1
        peaks = finite(budget.truth.abs()).view(-1, row).amax(1)[bad // row]
        yield (
            self.error[bad] <= sizes + peaks * (2 * budget.precision.noise),
            "that is small beside the rest of its row",
        )
        cancelling = sorted({node.step.inside or node.step.name for node in self.plan.nodes if node.cancels})
        if cancelling:
            for index in range(_LENIENT_SAMPLES):
                self._widen(Sample(index, lenient=True))
            reason = f"the usual short formula for {' and '.join(cancelling)} loses as much where the result is tiny"
            yield budget.covers(self.got, bad), reason


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(
        *(each.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8) for each in (a, b))
    )


def _coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    floats = [dtype.to_real() for dtype in (a, b) if is_float(dtype)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=a)


def _unusual_value(tensor: Tensor) -> str | None:
    """Kernels differ on these for good reasons, such as flushing subnormals, so they never make one fail."""
    values = elements(tensor, True)
    size = finite(values.abs())
    precision, huge = (DOUBLE, 2.0**500) if is_double(tensor.dtype) else (SINGLE, 2.0**60)
    found = {
        "NaN": values.isnan(),
        "+inf": values.isposinf(),
        "a huge value": size > huge,
        "a subnormal": (size > 0) & (size < precision.tiny / 2),
    }
    return next((name for name, where in found.items() if where.any()), None)


def _describe(judgement: Judgement, dtype: torch.dtype) -> str:
    digits = 17 if dtype == torch.float64 else 9
    got, exact = (str(x) if isinstance(x, int) else f"{x:.{digits}g}" for x in (judgement.got, judgement.exact))
    place = f"element {list(judgement.index)}" if judgement.index else "the result"
    text = f"{place} is {got}, exact {exact}, budget {judgement.budget:.2g}"
    return f"{text} ({judgement.bad} of {judgement.elements} elements are off)"
