"""What the integer tensors of an example call are: indices, lengths, offsets, or mere data."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

import torch

from verify.fuzz.inputs.asking import CLEARLY, Answer, Asker, Shapes, Unsure, Uses, as_code, is_length
from verify.fuzz.inputs.dtypes import dtype_name
from verify.fuzz.inputs.sequences import COUNTS, INDEX_DTYPES, OFFSETS, RISING, Cut
from verify.fuzz.inputs.size_arguments import integers_of
from verify.fuzz.model.contract import Dim, Operand
from verify.fuzz.model.signature import ANY_RANK, Sizes, names_in, size_of

_BLOCKS = (16, 32, 64, 128, 256, 512)
_BITS = 2**24  # integers that span more than this are packed bits, or hashes
SUMMED_UP = as_code("torch.cat([x.new_zeros(1), x[1:].cumsum(0)]).to(x.dtype)")


@dataclass(frozen=True)
class Role:
    operand: Operand
    dims: dict[str, Dim] = field(default_factory=dict)  # bounds without which no such values exist


def integer_role(asker: Asker, shapes: Shapes, name: str, samples: Sequence[torch.Tensor]) -> Role | None:
    """Offsets, indices or lengths. None for integers that are mere data. Raises Unsure if the shapes were inferred."""
    sample = asker.tensors[name]
    if sample.dtype not in INDEX_DTYPES or not sample.numel():
        return None
    role = Operand(dtype=dtype_name(sample.dtype))
    if (cut := asker.cuts.get(name)) and cut.slot and ANY_RANK not in (total := asker.size(shapes, cut.slot)):
        return Role(_cutting(asker, role, name, cut, total))
    values = torch.cat([x.flatten().long() for x in samples])
    sentinels, own = values[values < 0].unique().tolist(), sample.long()[sample.long() >= 0]
    if len(sentinels) > 1 or not own.numel():
        return None
    if _is_permutation(sample) and ANY_RANK not in (axis := shapes.axes[name][0]):
        earlier = [*asker.tensors.items()][: [*asker.tensors].index(name)]
        for other in (x for x, y in earlier if x.isidentifier() and shapes.axes[x] == (axis,) and _undoes(sample, y)):
            return Role(replace(role, below=_term(axis), prepare=as_code(f"{other}.argsort().to(x.dtype)", other)))
    steps = own.diff() if name in asker.totals else None  # a bound may be on each of those, and not on their total
    found = _limit(asker, shapes, name, int((own if steps is None else steps).max()))
    if not found and steps is not None:
        return Role(replace(role, min=int(steps.min()), max=int(steps.max()), prepare=SUMMED_UP))
    if not found:
        is_order = _is_permutation(sample) and ANY_RANK not in shapes.axes[name][0]
        return Role(replace(role, below=_term(shapes.axes[name][0]), unique=True)) if is_order else None
    size, counts = found
    # The full length is left out unless it is surely one: as an index it would be out of bounds.
    full = counts and (own.max() == size_of(size, shapes.own) or is_length(name))
    role = replace(role, below=_term(size, int(full)), also=sentinels or ())
    rises = sample.dim() == 1 and not sentinels and own[0] < own[-1] and bool((own.diff() >= 0).all())
    if rises and RISING.search(name):
        body = "x.sort().values" if own[0] else "torch.cat([x.new_zeros(1), x.sort().values[1:]])"
        return Role(replace(role, prepare=as_code(body)))
    choices = None if sentinels or full else _choices(asker, shapes, name, role, size)
    if counts:
        least = 1 if full and (values != 0).all() else None
        return choices or _lengths(asker, shapes, name, replace(role, min=least), size)
    distinct = all(len(x[x >= 0].unique()) == len(x[x >= 0]) for x in (each.long() for each in samples))
    by_chance = math.exp(-len(own) * (len(own) - 1) / 2 / size_of(size, shapes.own)) > 0.02
    if distinct and (not by_chance or _is_permutation(sample) or _assigns(asker, shapes)):
        return Role(replace(role, unique=True))
    if rises and len(own) >= CLEARLY:
        return Role(replace(role, prepare=as_code("x.sort().values")))
    return choices or Role(role)


def data_range(samples: Sequence[torch.Tensor]) -> Operand:
    """That of the samples. No sample of packed bits reaches the ends of its dtype, where a sign would show."""
    values = torch.cat([x.flatten().long() for x in samples])
    low, high = int(values.min()), int(values.max())
    top = 2 ** max(high, -low - 1).bit_length()
    if high - low > max(_BITS, top * 7 // 8) and len(values) >= CLEARLY:
        low, high = -top * (low < 0), top - 1
    return Operand(min=low, max=high)


def _term(size: str, more: int = 0) -> int | str:
    return int(size) + more if size.isdecimal() else f"{size}+{more}" if more else size


def _cutting(asker: Asker, role: Operand, name: str, cut: Cut, total: str) -> Operand:
    follows = cut.leader not in ("", name)
    if cut.way == OFFSETS and not follows:
        return replace(role, offsets=_term(total))
    body = cut.following(asker.cuts[cut.leader], total) if follows else cut.drawn(total)
    names = [each for each in (cut.leader, *names_in(total)) if each and re.search(rf"\b{each}\b", body)]
    return replace(role, below=_term(total, 1), prepare=as_code(body, *dict.fromkeys(names)))


def _is_permutation(x: torch.Tensor) -> bool:
    """Of a few numbers, or in order, it may be anything."""
    if x.dtype not in INDEX_DTYPES or x.dim() != 1 or len(x) < 5:
        return False
    return torch.equal(x.long().sort().values, torch.arange(len(x))) and bool((x.long().diff() < 0).any())


def _undoes(x: torch.Tensor, other: torch.Tensor) -> bool:
    return _is_permutation(other) and torch.equal(other.long().argsort(), x.long())


def _lengths(asker: Asker, shapes: Shapes, name: str, role: Operand, size: str) -> Role:
    """A request's keys include its new tokens. So lengths that are never below those of a cut stay so."""
    sample, order = asker.tensors[name].long(), [*asker.tensors]
    for other, cut in asker.cuts.items() if shapes.dims and is_length(name) and "prefix" not in name.lower() else ():
        how = {OFFSETS: ".diff()", COUNTS: ""}.get(cut.way)
        counts = asker.tensors[other].long().diff() if how else asker.tensors[other].long()
        if how is None or cut.slot is None or counts.shape != sample.shape or (sample < counts).any():
            continue
        total, each = asker.size(shapes, cut.slot), shapes.axes[name][0]
        aligned = shapes.axes[other] == (f"{each}+1" if how else each,)
        fits = shapes.dims.get(total) == Dim() and total not in names_in(size)
        fits = fits and shapes.own[total] <= size_of(size, shapes.own)
        if not (aligned and fits and other.isidentifier() and order.index(other) < order.index(name)):
            raise Unsure(f"{name} may have to be at least the lengths in {other}")
        prepare = as_code(f"x.maximum({other}{how}).to(x.dtype)", other)
        return Role(replace(role, prepare=prepare), {total: Dim(max=_term(size))})
    return Role(role)


def _choices(asker: Asker, shapes: Shapes, name: str, role: Operand, size: str) -> Role | None:
    """No row of a top-k names one expert twice."""
    sample, width = asker.tensors[name].long(), "".join(shapes.axes[name][-1:])
    if sample.dim() < 2 or sample.shape[-1] < 2 or not sample.sort().values.diff().all():
        return None
    if shapes.dims.get(width) != Dim() or width in names_in(size):
        return None
    if not ("topk" in name.lower().replace("_", "") or _assigns(asker, shapes)):
        return None
    span = size if size.isalnum() else f"({size})"
    body = f"((x[..., :1] + (x % ({span} // x.shape[-1]) + 1).cumsum(-1)) % {span}).to(x.dtype)"
    return Role(replace(role, prepare=as_code(body, *dict.fromkeys(names_in(size)))), {width: Dim(max=_term(size))})


def _limit(asker: Asker, shapes: Shapes, name: str, largest: int) -> tuple[str, bool] | None:
    """The size past which the reference raises or makes no more difference, and whether that size is itself valid.

    Small sizes equal a constant by chance, so it must hold at two points.
    """
    other = shapes.own
    if not asker.is_small(shapes, other):
        more = {x: (2 + 4 * at) * int(dim.multiple_of) for at, (x, dim) in enumerate(shapes.dims.items())}
        other = {x: size + more.get(x, 0) for x, size in shapes.at.items()}
    points = [shapes.at, *[other] * (other != shapes.at and asker.ask(shapes, other) is not None)]

    def found(*points: Sizes, varied: bool = False) -> Iterator[tuple[str, bool]]:
        """A size that is valid at one point only may be the true bound's neighbour there, so it comes last."""
        doubtful = []
        for size, block in _bounds(asker, shapes, name, largest):
            counts = _ends_at(asker, shapes, name, size, block, points[0], varied)
            if counts is None or not (counts or largest < size_of(size, shapes.own)):
                continue
            elsewhere = {_ends_at(asker, shapes, name, size, block, at, varied) for at in points[1:]}
            if elsewhere <= {counts}:
                yield size, counts
            elif None not in elsewhere:
                doubtful.append((size, counts))
        yield from doubtful

    limit = next(found(*points), None)
    hidden = limit is None and shapes.dims and len(points) > 1 and other is shapes.own and any(found(other))
    limit = next(found(*points, varied=True), None) if hidden else limit
    if shapes.dims and asker.is_spent:
        raise Unsure(f"it takes too many calls of the reference to find the bound of {name}")
    if hidden and limit is None:
        raise Unsure(f"the bound of {name} does not follow the other sizes")
    return limit


def _bounds(asker: Asker, shapes: Shapes, name: str, largest: int) -> list[tuple[str, int]]:
    """Sizes that may bound the values, each with how many of those make one step along it."""
    axes = [axis for other, each in shapes.axes.items() for axis in each if other != name or len(each) > 1]
    axes = [axis for axis in dict.fromkeys([*axes, *shapes.axes[name]]) if ANY_RANK not in axis]
    plain, integers = [axis if axis.isalnum() else f"({axis})" for axis in axes], integers_of(asker).values()
    state = [size for each in asker.domain.state_operands for size in asker.domain.given[each].data.shape]
    sizes = [*axes, *map(str, sorted({*state, *integers})), *(f"{a}*{b}" for a, b in combinations(plain, 2))]
    bounds = [(size, 1) for size in dict.fromkeys(sizes) if size_of(size, shapes.own) >= max(largest, 2)]
    blocks = ((f"{block}*{axis}", block) for axis, block in product(plain, sorted({*integers, *_BLOCKS})))
    return bounds + [(size, block) for size, block in blocks if largest <= size_of(size, shapes.own) <= 8 * largest]


def _ends_at(asker: Asker, shapes: Shapes, name: str, size: str, block: int, at: Sizes, varied: bool) -> bool | None:
    """True if the values count up to this size, False if they are indices below it, and None if it is no bound."""
    end, others = size_of(size, at), asker.surroundings(shapes, at, name)[: 1 + varied][-1]

    def ask(value: int) -> Answer | None:
        return asker.ask(shapes, at, others | {name: asker.filled(name, value)})

    if (last := ask(end - block)) is None:
        return None
    if (full := ask(end)) is None:
        return False if block == 1 or ask(end - 1) else None
    if last.same(full):
        return False if block == 1 and not last.same(ask(end - 2)) else None
    if block > 1 and last.same(ask(end - block + 1)):
        return None
    return True if (past := ask(end + 1)) is None or full.same(past) or past.cut_short > full.cut_short == 0 else None


def _assigns(asker: Asker, shapes: Shapes) -> bool:
    """Whether the reference stores at indices, so that a repeated one would leave the winner open."""
    with Uses() as uses:
        answer = asker.ask(shapes)
    return uses.assigns or (not uses.adds and bool(answer and answer.written))
