"""One example in full: the values and layout of each operand, the parameters, and how kernels are launched."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from verify.errors import UsageError
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.dtypes import bits, dtype_name
from verify.fuzz.inputs.layouts import FAR, Layout
from verify.fuzz.inputs.signature import Sizes, expand
from verify.fuzz.inputs.values import NORMAL, VALUES, Fill, make_values

_SHOWN_ELEMENTS = 12


@dataclass(frozen=True, eq=False)
class Argument:
    """One tensor operand. Its data is contiguous and on the CPU; the layout is applied when it is placed."""

    data: torch.Tensor
    raw: torch.Tensor  # the data before the operand's `prepare`
    fill: Fill = field(default_factory=Fill)
    layout: Layout = field(default_factory=Layout)
    requires_grad: bool = False

    @property
    def layout_name(self) -> str:
        return (self.layout if self.layout.shows_in(self.data.shape) else Layout()).name


@dataclass(frozen=True)
class Launching:
    specialised: bool = False  # compile as the user's launch would: on `== 1` and `% 16`
    config: int = 0  # which config an autotuned kernel uses, modulo their number
    tuning: bool = False  # the call on which the autotuner benchmarks, and so runs the kernel more than once


@dataclass(frozen=True, eq=False)
class Case:
    dtype: str
    sizes: dict[str, int]
    arguments: dict[str, Argument]
    params: dict[str, Any] = field(default_factory=dict)
    seed: int = 0  # of the parameters and the incoming gradients
    incoming: Layout = field(default_factory=Layout)  # of the incoming gradients
    launching: Launching = field(default_factory=Launching)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [argument.data for argument in self.arguments.values()]

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    @property
    def ordinary(self) -> bool:
        return all(argument.fill.values == NORMAL for argument in self.arguments.values())

    @property
    def smooth(self) -> bool:
        return all(VALUES[argument.fill.values].smooth for argument in self.arguments.values())

    @property
    def wants_gradients(self) -> bool:
        return any(argument.requires_grad for argument in self.arguments.values())

    @property
    def far(self) -> bool:
        return any(argument.layout_name in FAR for argument in self.arguments.values())

    def with_arguments(self, *names: str, **changes: Any) -> "Case":
        """With the same changes to the named arguments, or to all."""
        changed = {name: replace(self.arguments[name], **changes) for name in names or self.arguments}
        return replace(self, arguments=self.arguments | changed)

    def launched(self, **changes: Any) -> "Case":
        return replace(self, launching=replace(self.launching, **changes))


def with_values(domain: Domain, name: str, argument: Argument, raw: torch.Tensor) -> Argument:
    """The argument with other values, made fit for its layout and prepared."""
    data = raw = argument.layout.conform(raw)
    prepare = domain.operands[name].prepare
    if prepare is not None and raw.numel():
        try:
            data = prepare(raw.clone()).detach().cpu().contiguous()
        except Exception as error:
            raise UsageError(f"prepare of {name!r} raised {error!r} on a tensor of {_type_of(raw)}") from error
        if data.shape != raw.shape:
            raise UsageError(f"prepare of {name!r} turned {_type_of(raw)} into {_type_of(data)}; keep the shape")
        if not torch.equal(bits(argument.layout.conform(data)), bits(data)):
            argument = replace(argument, layout=Layout())
    return replace(argument, data=data, raw=raw)


def make_argument(domain: Domain, name: str, sizes: Sizes, dtype: str, fill: Fill, layout: Layout) -> Argument:
    shape = domain.shapes(sizes)[list(domain.operands).index(name)]
    raw = make_values(fill, shape, dtype, domain.operands[name], domain.index_limit(name, sizes))
    return with_values(domain, name, Argument(raw, raw, fill, layout), raw)


def refilled(domain: Domain, case: Case, name: str, fill: Fill, dtype: str | None = None) -> Case:
    old = case.arguments[name]
    new = make_argument(domain, name, case.sizes, dtype or dtype_name(old.raw.dtype), fill, old.layout)
    return replace(case, arguments=case.arguments | {name: replace(new, requires_grad=old.requires_grad)})


def resized(domain: Domain, case: Case, sizes: dict[str, int], starts: Sizes | None = None) -> Case:
    """The same values in other sizes: a window from `starts`, repeated if the size grows.

    A dimension that `sizes` lacks, which is one of `...`, is dropped. Raises Undrawable if no parameters fit.
    """
    params = case.params
    if domain.depends_on_sizes:
        params = domain.draw_params(sizes, case.seed)
    result = replace(case, sizes=sizes, params=params, arguments=dict(case.arguments))
    for (name, argument), axes, shape in zip(
        case.arguments.items(), domain.signature.inputs, domain.shapes(sizes), strict=True
    ):
        raw = argument.raw
        if not raw.numel():
            result = refilled(domain, result, name, replace(argument.fill, axis=-1))
            continue
        old_axes = expand(axes, case.sizes)
        dropped = case.sizes.keys() - sizes.keys()
        window = bits(raw)[tuple(0 if axis in dropped else slice(None) for axis in old_axes)]
        for position, (axis, size) in enumerate(zip(expand(axes, sizes), shape, strict=True)):
            start = (starts or {}).get(axis, 0)
            window = window.index_select(position, (start + torch.arange(size)) % window.shape[position])
        raw = window.clone().view(raw.dtype)
        if limit := domain.index_limit(name, sizes):
            kept = torch.isin(raw, torch.tensor(domain.operands[name].also, dtype=raw.dtype)) | (raw.double() < limit)
            raw = torch.where(kept, raw, (raw.long() % limit).to(raw.dtype))
        result.arguments[name] = with_values(domain, name, argument, raw)
    return result


def _type_of(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def describe(case: Case, values: bool = True) -> str:
    """One line for each operand and parameter."""
    lines = []
    for name, argument in case.arguments.items():
        text = f"{name}: {_type_of(argument.data)}"
        if argument.layout.shows_in(argument.data.shape):
            strides, offset = argument.layout.place(argument.data.shape)
            text += f", {argument.layout.name} (strides {strides}{f', storage offset {offset}' if offset else ''})"
        if argument.data.numel():
            small = values and argument.data.numel() <= _SHOWN_ELEMENTS
            text += f" = {_listed(argument.data)}" if small else f", {argument.fill.values} values"
        lines.append(text)
    return "\n".join([*lines, *(f"{name} = {value!r}" for name, value in case.params.items())])


def _listed(tensor: torch.Tensor) -> str:
    """Each float in the fewest digits that give it back in its dtype."""
    if tensor.dim():
        return f"[{', '.join(map(_listed, tensor))}]"
    value = tensor.item()
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 17) if isinstance(value, float))
    return str(next((short for short in rounded if torch.tensor(short, dtype=tensor.dtype).item() == value), value))
