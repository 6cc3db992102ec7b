"""Convolutions of many groups. In float64 on a CPU, torch takes the groups one by one; these take the taps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_GROUPS_A_TAP = 8  # a tap costs about as much as this many groups


def quicker(op: Any, args: Sequence[Any]) -> Callable[..., Any]:
    """What computes the same as `op` on these arguments, in the least time."""
    if op not in _BY_TAPS:
        return op
    at = int(op is aten.convolution_backward.default)
    x, weight, transposed, groups = args[at], args[at + 1], args[at + 6], args[at + 8]
    slow = x.is_cpu and x.dtype == torch.float64 and x.numel() and not transposed
    return _BY_TAPS[op] if slow and groups > _GROUPS_A_TAP * weight[0, 0].numel() else op


class _Taps:
    """The padded input and the weight, each with an axis of groups."""

    def __init__(self, x: Tensor, weight: Tensor, groups: int, *steps: list[int]) -> None:
        self._strides, pads, self._dilations = (each * ((x.dim() - 2) // len(each)) for each in steps)
        self._ends = [end for pad in reversed(pads) for end in (pad, pad)]
        padded = torch.nn.functional.pad(x, self._ends)
        self.x, self.weight = padded.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))

    def __iter__(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """The index of each tap in the weight, and of what it meets in the input."""
        widths = self.weight.shape[3:]
        for tap in product(*map(range, widths)):
            axes = zip(tap, widths, self.x.shape[3:], self._strides, self._dilations, strict=True)
            met = (slice(at * gap, size - (width - 1 - at) * gap, stride) for at, width, size, stride, gap in axes)
            yield (..., *tap), (..., *met)

    def unpadded(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, [-pad for pad in self._ends]).flatten(1, 2).contiguous()


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    taps = _Taps(x, weight, options[5], *options[:3])
    parts = (torch.einsum("ngi...,goi->ngo...", taps.x[met], taps.weight[tap]) for tap, met in taps)
    y = sum(parts, x.new_zeros(())).flatten(1, 2).contiguous()
    return y if bias is None else y + bias.view(-1, *[1] * (x.dim() - 2))


def _backward(dy: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> list[Tensor | None]:
    taps, wanted = _Taps(x, weight, options[5], *options[:3]), options[6]
    grouped, dx, dw = dy.unflatten(1, (options[5], -1)), torch.zeros_like(taps.x), torch.zeros_like(taps.weight)
    for tap, met in taps:
        if wanted[0]:
            dx[met] += torch.einsum("ngo...,goi->ngi...", grouped, taps.weight[tap])
        if wanted[1]:
            dw[tap] = torch.einsum("ngo...,ngi...->goi", grouped, taps.x[met])
    gradients = taps.unpadded(dx), dw.flatten(0, 1).contiguous(), dy.sum([0, *range(2, dy.dim())])
    return [each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)]


_BY_TAPS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _forward,
    aten.convolution_backward.default: _backward,
}
