"""What a few small runs of the reference tell about a kernel before any example is drawn.

They show which operands it overwrites, in which a mask of -inf has a meaning, along which dimensions elements act on
each other (where long rows, masks and ties matter), and which dimensions make it costly faster than they make the
operands large.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from verify.fuzz.checks.calling import results_of, run_on_copies
from verify.fuzz.checks.memory import PlainDispatchMode
from verify.fuzz.inputs.case import make_argument
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, bits, differences, dtype_name
from verify.fuzz.inputs.layouts import Layout
from verify.fuzz.inputs.shapes import Costs, Growth, largest_tensor, project, smallest_sizes
from verify.fuzz.inputs.signature import ANY_SIZE, dimension_names, expand
from verify.fuzz.inputs.values import Fill


@dataclass(frozen=True)
class Survey:
    overwritten: list[str] = field(default_factory=list)
    unmaskable: list[str] = field(default_factory=list)
    coupled: list[str] = field(default_factory=list)
    costs: Costs = field(default_factory=Costs)


class _Meter(PlainDispatchMode):
    ops = 0
    largest = 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if "scaled_dot_product" in str(func):  # fused here, but the oracle forms its scores
            sizes.append(args[0].numel() // args[0].shape[-1] * args[1].shape[-2])
        self.ops, self.largest = self.ops + 1, max([self.largest, *sizes])
        return result


def survey(reference: Callable[..., Any] | None, domain: Domain) -> Survey:
    """Whatever cannot be learnt, because the reference raises, is left at a default; the run reports the error."""
    sizes = smallest_sizes(domain, 4)
    if reference is None:
        return Survey()
    overwritten, unmaskable, coupled, growth = [], [], [], {}
    with _ignoring_reference_errors():
        tensors = _operands(domain, sizes, seed=0)
        _, after = run_on_copies(reference, tensors, domain.draw_params(sizes, 0))
        overwritten = [name for name, tensor in zip(domain.operands, after, strict=True) if tensor._version]
    results = results_of(reference, domain.with_inplace(overwritten))
    for name in domain.operands:
        with _ignoring_reference_errors():
            if not _takes_masks(results, domain, sizes, name):
                unmaskable.append(name)
    for name in dimension_names(domain.signature.inputs):
        with _ignoring_reference_errors():
            if _is_coupled(results, domain, sizes, name):
                coupled.append(name)
    for name in domain.dims:
        with _ignoring_reference_errors():
            growth[name] = _growth(reference, domain, name)
    broadcasts = False
    with _ignoring_reference_errors():
        even = smallest_sizes(domain, 8)
        broadcasts = _metered(reference, domain, even).largest >= 4 * largest_tensor(domain, even)
    return Survey(overwritten, unmaskable, coupled, Costs(growth, broadcasts))


def _ignoring_reference_errors() -> suppress:
    return suppress(Exception)


def _operands(domain: Domain, sizes: dict[str, int], seed: int) -> list[torch.Tensor]:
    return [
        make_argument(domain, name, sizes, (operand.dtype or domain.dtypes)[0], Fill(seed=seed + at), Layout()).data
        for at, (name, operand) in enumerate(domain.operands.items())
    ]


def _takes_masks(results: Callable[..., list[Any]], domain: Domain, sizes: dict[str, int], name: str) -> bool:
    """Whether -inf at the end of some axis adds no NaN to the results. It does in a factor of a matrix product."""
    position, operand = list(domain.operands).index(name), domain.operands[name]
    tensors = _operands(domain, sizes, seed=0)
    if dtype_name(tensors[position].dtype) not in DIFFERENTIABLE:
        return True
    if operand.finite or operand.min is not None:
        return False

    def nans(tensor: torch.Tensor) -> int:
        given = [*tensors[:position], tensor, *tensors[position + 1 :]]
        outputs, _ = run_on_copies(results, given, domain.draw_params(sizes, 0))
        return sum(int((output != output).sum()) for output in outputs if isinstance(output, torch.Tensor))

    def masked(axis: int) -> torch.Tensor:
        raw = tensors[position].clone()
        torch.atleast_1d(raw).select(axis, -1).fill_(-torch.inf)
        return operand.prepare(raw) if operand.prepare else raw

    plain = nans(tensors[position])
    return any(nans(masked(axis)) <= plain for axis in range(max(tensors[position].dim(), 1)))


def _is_coupled(results: Callable[..., list[Any]], domain: Domain, sizes: dict[str, int], name: str) -> bool:
    """Whether changing the operands at one index of the dimension changes a result at another."""
    outputs = [expand(axes, sizes) for axes in domain.signature.outputs]
    if not any(name in axes for axes in outputs):
        return True
    middle = sizes[name] // 2
    tensors, changed = _operands(domain, sizes, seed=0), _operands(domain, sizes, seed=0)
    for tensor, other, axes in zip(changed, _operands(domain, sizes, seed=100), domain.signature.inputs, strict=True):
        if name in axes:
            axis = expand(axes, sizes).index(name)
            bits(tensor).select(axis, middle).copy_(bits(other).select(axis, middle))
    before, after = (
        run_on_copies(results, operands, domain.draw_params(sizes, 0))[0] for operands in (tensors, changed)
    )
    return any(
        differences(old, new).index_fill(axes.index(name), torch.tensor(middle), False).any()
        for old, new, axes in zip(before, after, outputs, strict=True)
        if name in axes and ANY_SIZE not in axes and old is not None
    )


def _metered(reference: Callable[..., Any], domain: Domain, sizes: dict[str, int]) -> _Meter:
    tensors, params = _operands(domain, sizes, seed=0), domain.draw_params(sizes, 0)
    with _Meter() as meter:
        run_on_copies(reference, tensors, params)
    return meter


def _growth(reference: Callable[..., Any], domain: Domain, name: str) -> Growth:
    base, points = smallest_sizes(domain, 2), []
    for size in (64, 128):
        sizes = project(domain, base | {name: max(size, base[name] * size // 64)})
        if sizes is None:
            return Growth()
        points.append((sizes[name], _metered(reference, domain, sizes)))
    (small, low), (large, high) = points
    if large == small:
        return Growth()
    quadratic = high.largest / low.largest > (large / small) ** 1.5
    return Growth(high.largest / large**2 if quadratic else 0.0, max(high.ops - low.ops, 0) / (large - small))
