"""Shapes that the signature does not cover, and that the reference takes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from triton import JITFunction

from verify.device.patches import replaced
from verify.device.steering import TooCostly
from verify.fuzz.checks import MOST_ELEMENTS
from verify.fuzz.checks.exploring import Answer, Idea, asked, tried
from verify.fuzz.checks.exploring.operands.ideas import answer_to, applied, arguments_of, is_near
from verify.fuzz.checks.exploring.operands.values import multiplied, unbounded
from verify.fuzz.inputs.example import Example
from verify.fuzz.model.signature import ANY_RANK, ANY_SIZE
from verify.fuzz.running.runs import Runs

_MOST_ONES = 3
_SPARE, _LONGER = 3, (37, 42)
_NO_ROWS = "kernels seldom promise a gradient for rows that no sequence has"
# Most wrappers are written for one rank and equal shapes. These say that one is meant for more.
_ANY_RANK = re.compile(r"shape\[(-1|:-\d)|size\(-1\)|(reshape|view)\(\(?-1|flatten\(|numel\(\)(?! *(:|==|>|and|else))")
_ANY_TRAILING = re.compile(r"(reshape|view)\(.*, *-1\)|flatten\((start_dim=)?[12]\)|shape\[[12]:\]|numel\(\) *//")
_RANK = "kernels seldom promise every rank"
_BROADCASTS = re.compile(r"broadcast|\.expand")


def other_shapes(runs: Runs, free: list[str], text: str, plain: Answer) -> list[Idea]:
    ideas = [*_ranks_and_broadcasts(runs, free, text, plain), *_ratios(runs, free), *_ones(runs, free)]
    return [*ideas, *_counts(runs, free, plain), *_unequal(runs, free), *_spare_rows(runs, free)]


def _ranks_and_broadcasts(runs: Runs, free: list[str], text: str, plain: Answer) -> Iterator[Idea]:
    domain = runs.example.domain
    axes = {name: domain.axes(name) for name in runs.example.arguments if name not in domain.state_operands}
    first = next(iter(axes.values()), ())
    if not first or any(domain.is_kept(x) or domain.operands[x].offsets is not None for x in axes) or domain.sized:
        return
    batched = [name for name, own in axes.items() if own[:1] == first[:1] and (len(own) > 1 or len(first) == 1)]
    if ANY_RANK not in first and {*batched} <= {*free} and _ANY_RANK.search(text):
        more = {"departure": {"axes": {x: ["2", *axes[x]] for x in batched}}, "explored": "with one more axis"}
        if (answer := tried(runs, more)) and _is_a_batch(runs, more, batched, answer, plain):
            yield more | {"lenient": _RANK}
            fewer = {"departure": {"axes": {x: list(axes[x][1:]) for x in batched}}, "explored": "with one axis fewer"}
            yield from [fewer | {"lenient": _RANK}] if len(first) > 1 and tried(runs, fewer) else []
    alike = [name for name, own in axes.items() if own == first]
    if ANY_RANK not in first and len(first) > 1 and {*alike} <= {*free} and _ANY_TRAILING.search(text):
        more = {"departure": {"axes": {x: [*first, "3"] for x in alike}}, "explored": "with one more axis at the end"}
        yield from [more | {"lenient": _RANK}] if _is_flattened(runs, more, alike) else []
    lines = "\n".join(line for line in text.splitlines() if _BROADCASTS.search(line))
    spread = [x for x in list(axes)[1:] if x in free and re.search(rf"\b{re.escape(x)}\b|\(\*", lines)]
    for name in [x for x in spread if axes[x] == first][:2]:
        for at in {0, len(first) - 1} if ANY_RANK not in first and not domain.operands[name].inplace else ():
            idea = {"departure": {"axes": {name: [*first[:at], "1", *first[at + 1 :]]}}}
            idea |= {"explored": f"with {name} broadcast", "lenient": "kernels seldom promise to broadcast"}  # type: ignore[dict-item]
            yield from [idea] if tried(runs, idea) else []


def _is_a_batch(runs: Runs, idea: Idea, batched: list[str], larger: Answer, plain: Answer) -> bool:
    """Whether the reference treats the new axis as a batch, and does not merely broadcast it against another."""
    tensors = applied(runs.example, **idea).tensors
    last = asked(runs, runs.example.with_data({x: tensors[x][-1] if x in batched else tensors[x] for x in tensors}))
    return last is not None and all(
        whole.shape == result.shape or (whole.shape == (2, *result.shape) and is_near(whole[-1], part))
        for whole, part, result in zip(larger.results, last.results, plain.results, strict=False)
    )


def _is_flattened(runs: Runs, idea: Idea, names: list[str]) -> bool:
    """Whether the reference takes the last two axes as one, as a norm over channels does with height and width."""
    if (larger := tried(runs, idea)) is None:
        return False
    tensors = applied(runs.example, **idea).tensors
    flat = asked(
        runs, runs.example.with_data({x: tensors[x].flatten(-2) if x in names else tensors[x] for x in tensors})
    )
    pairs = zip(larger.results, flat.results if flat else (), strict=False)
    return flat is not None and all(is_near(whole.flatten(), part.flatten()) for whole, part in pairs)


def _numbers(example: Example) -> set[int]:
    """The integer arguments. One may repeat what a tensor says, and the reference may read only the tensor."""
    return {each for each in arguments_of(example).values() if type(each) is int and each > 1}


def _ratios(runs: Runs, free: list[str]) -> Iterator[Idea]:
    """One call shows one ratio of two sizes, such as of query heads to key heads. A large one is a format's block."""
    domain = runs.example.domain
    axes = {name: domain.axes(name) for name in domain.operands}
    ties = {axis for own in axes.values() for axis in own if re.fullmatch(r"[2-8]\*\w+", axis)}
    bounds = str([(x.below, x.offsets) for x in domain.operands.values()]) + str(domain.sized)
    for tie in sorted(ties) if domain.inferred else ():
        ratio, unit = tie.split("*")
        names = [name for name, own in axes.items() if tie in own]
        if {*names} <= {*free} and int(ratio) not in _numbers(runs.example) and tie not in bounds:
            ideas: list[Idea] = [
                {
                    "departure": {"axes": {x: [size if axis == tie else axis for axis in axes[x]] for x in names}},
                    "explored": f"with {size} for {tie}",
                }
                for size in (f"{5 if ratio == '3' else 3}*{unit}", unit)
            ]
            yield from ideas if all(tried(runs, idea) for idea in ideas) else ()  # a slice takes one by accident


def _unequal(runs: Runs, free: list[str]) -> Iterator[Idea]:
    """Inference keeps sizes equal where the reference may only be cutting a tensor short, as under a causal mask.

    A function that tells its kernels both sizes means them to differ. A last axis is told anyway, as a stride.
    """
    domain = runs.example.domain

    def longer(size: str, more: dict[str, int]) -> Idea:
        axes = {name: _padded(domain.axes(name), size, each) for name, each in more.items()}
        return {"departure": {"axes": axes}, "explored": f"with a longer {size} in {' and '.join(more)}"}

    for size in domain.dims if domain.inferred and not domain.sized else ():
        names = [name for name in runs.example.arguments if size in domain.axes(name)[:-1]]
        ideas = [longer(size, dict.fromkeys(part, _LONGER[0])) for part in (names[:1], names[1:])]
        if len(names) > 1 and {*names} <= {*free} and all((x := answer_to(runs, y)) and x.is_finite for y in ideas):
            apart = longer(size, {name: _LONGER[name == names[0]] for name in names})
            told = _told(runs, applied(runs.example, **apart)) if answer_to(runs, apart) else []
            yield from ideas if all(runs.example.sizes[size] + more in told for more in _LONGER) else ()


def _padded(axes: Sequence[str], size: str, more: int) -> list[str]:
    return [f"{axis}+{more}" if axis == size else axis for axis in axes]


def _told(runs: Runs, example: Example) -> list[int]:
    """The integers that the first launch is given."""
    told: list[int] = []

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
        told.extend(each for each in (*args, *kwargs.values()) if type(each) is int)
        raise TooCostly("it got as far as a launch")

    with replaced(JITFunction, "run", launch):
        runs.run(example, backward=False)
    return told


def _ones(runs: Runs, free: list[str]) -> Iterator[Idea]:
    """An axis of length 1 hides its stride. A broadcast cannot take two other lengths, so this one is none."""
    domain = runs.example.domain
    axes = {x: domain.axes(x) for x in free if x not in domain.state_operands and not domain.is_kept(x)}
    ones = [(name, at) for name, own in axes.items() for at, axis in enumerate(own) if axis == "1" and len(own) > 1]

    def longer(names: list[str], at: int, size: str) -> Idea:
        return {
            "departure": {"axes": {x: [*axes[x][:at], size, *axes[x][at + 1 :]] for x in names}},
            "explored": f"with {size} for the 1 in axis {at} of {' and '.join(names)}",
        }

    done = set()
    for name, at in ones[:_MOST_ONES] if domain.inferred and 1 not in runs.example.sizes.values() else ():
        alike = [x for x in axes if at and axes[x][: at + 1] == axes[name][: at + 1]]  # as a cache and its scales
        for names in filter(None, [alike, [name]]) if (name, at) not in done else ():
            if all(tried(runs, longer(names, at, size)) for size in "23"):
                done |= {(x, at) for x in names}
                yield longer(names, at, "3")
                break


def _counts(runs: Runs, free: list[str], plain: Answer) -> Iterator[Idea]:
    """Integers that say how long a result is, such as repeats."""
    example, elements = runs.example, sum(x.numel() for x in plain.results)
    for name in unbounded(runs, free) if elements and not _numbers(example) else ():
        tripled = answer_to(runs, multiplied(example, name, 3))
        if tripled and sum(x.numel() for x in tripled.results) >= 2 * elements:
            factors = [x for x in (11, 257) if x * elements <= MOST_ELEMENTS]
            yield from (idea for x in factors if answer_to(runs, idea := multiplied(example, name, x)))


def _spare_rows(runs: Runs, free: list[str]) -> Iterator[Idea]:
    """A padded batch has rows after its last sequence. Few kernels write those, so no result may have them."""
    domain = runs.example.domain
    cuts = {name: x.offsets for name, x in domain.operands.items() if x.offsets is not None}
    for name, total in cuts.items() if len(cuts) == 1 and domain.inferred and not domain.sized else ():
        rows = [x for x in domain.operands if total in domain.axes(x)]
        axes = {x: _padded(domain.axes(x), str(total), _SPARE) for x in rows}
        idea: Idea = {"departure": {"axes": axes}, "explored": f"with {_SPARE} rows after the last of {name}"}
        if not (rows and {name, *rows} <= {*free} and (answer := answer_to(runs, idea))):
            continue
        padded = applied(runs.example, **idea)
        other = {x: padded.tensors[x].clone() for x in rows}
        for x, data in other.items():
            data.narrow(domain.axes(x).index(total), -_SPARE, _SPARE).zero_()
        cleared = asked(runs, padded.with_data(other))
        is_spare = cleared and all(map(torch.equal, cleared.results, answer.results))
        if is_spare and not any({total, ANY_SIZE} & {*each} for each in domain.signature.outputs):
            yield idea | {"frozen": True}
            yield from [idea | {"lenient": _NO_ROWS}] * runs.example.wants_gradients
