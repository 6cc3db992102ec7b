"""Other values for the arguments that the function and its reference both take, alone and crossed."""

import inspect
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from inspect import Parameter
from itertools import combinations, islice, zip_longest
from typing import Any

import torch

from verify.fuzz.checks import MOST_ELEMENTS, Bases, Wish
from verify.fuzz.checks.exploring import AS_TENSOR, Idea, asked, by_call, followed, ideas_from, tried
from verify.fuzz.checks.exploring.left_out import guessed
from verify.fuzz.checks.exploring.operands.values import sentinels
from verify.fuzz.inputs.departures import Departed, written
from verify.fuzz.inputs.domain import callable_of, further_arguments
from verify.fuzz.inputs.example import Example
from verify.fuzz.model.call import Blank
from verify.fuzz.model.observations import Observation, Outline, Seen, Traits
from verify.fuzz.running.remarks import Fact, Remark
from verify.fuzz.running.runs import Runs
from verify.reach.compared import Code
from verify.results.verdicts import Omitted

COVERS = "other keywords"
_NAME = "keywords"
_MOST_VALUES, _MOST_ALONE, _MOST_PAIRS, _MOST_CROSSINGS = 6, 24, 10, 48
_EDGES = (
    ("masked", "leading mask"),
    ("large",),
    ("wide", "high"),
    ("zero rows", "ties"),
    ("negative", "offset"),
    ("small", "tiny"),
)
_SIGNED = re.compile(r"alpha|diagonal|shifts?|exponent|(\w+_)?slope|(fill_|pad_)?value")
_MAY_BE_ZERO = re.compile(r"(\w+_)?(idx|index|id|dim|axis|start|threshold|min|max)|(min|max)_val\w*")
_TORCHS_WORDS = {"reduction": ("mean", "sum", "none"), "approximate": ("none", "tanh")}
_AXIS = re.compile(r"(start_|end_)?(dims?|axis|axes)\d?")
# A reference that ignores such a flag does not say what the caller promises or gives up by setting it.
_BARGAIN = re.compile(
    r"in_?place|overwrite|tf32|fp\d|fast|approx|exact|precis|determin|sorted|align|contig|assume|safe"
)
_BLOCK = re.compile(r"block|chunk|tile|warps", re.IGNORECASE)
_EPSILON = 0.01  # a smaller number only guards a division


def wanted(outline: Outline, seen: Seen) -> Iterator[Wish]:
    for bases in by_call(outline, seen):
        first = bases[0][0]
        yield first.again()
        ideas, others, forms = ideas_from(_NAME, first, seen), _crossings(bases), _forms(bases)
        yield from (first.again(**idea) for idea in ideas)
        for turn, idea in enumerate(ideas):
            edges = others[1:][turn % len(others) :] + others[1:]  # few ideas meet every edge, and many take turns
            for other in [*others[:1], *edges][: max(2, min(_MOST_CROSSINGS // len(ideas), len(others)))]:
                yield other.again(**idea)
            yield from (other.again(**idea) for other in forms if _picks_a_path(idea))


def _crossings(bases: Bases) -> list[Observation]:
    """One example of several blocks, then one for each kind of edge. The same dtype and sizes spare compiles."""
    first = bases[0][1]

    def width(sizes: Mapping[str, int]) -> int:
        return (max(sizes.values(), default=1) - 1).bit_length()

    alike = [x for x in bases if x[1].absent == first.absent and x[1].elements <= MOST_ELEMENTS]
    alike.sort(key=lambda x: (x[1].dtype != first.dtype, not x[1].asking, abs(width(x[1].sizes) - width(first.sizes))))
    long = [(each, x) for each, x in alike if x.ordinary and x.dtype == first.dtype] or bases[:1]
    # Blocks most often tile the last dimension.
    blocks = max(long, key=lambda x: (*(min(size, 1025) for size in [*x[1].sizes.values()][::-1]), -x[1].elements))
    edges = (next((each for each, x in alike if {*x.values.values()} & {*edge}), None) for edge in _EDGES)
    return [blocks[0], *filter(None, edges)]


def _forms(bases: Bases) -> list[Observation]:
    """What a second path through a wrapper forgets: strides, and an axis of length 1."""
    first = bases[0][1]
    alike = [x for x in bases if (x[1].absent, x[1].dtype) == (first.absent, first.dtype) and x[1].ordinary]
    alike = [x for x in alike if x[1].elements <= MOST_ELEMENTS // 8]

    def strided(traits: Traits) -> int:
        count = sum(layout in ("transposed", "sliced", "stepped") for layout in traits.layouts.values())
        return count * (min(traits.sizes.values(), default=2) > 1)

    odd = sorted((x for x in alike if strided(x[1])), key=lambda x: -strided(x[1]))
    thin = [x for x in alike if 1 in x[1].sizes.values() and max(x[1].sizes.values()) > 1]
    return [each for each, _ in (*odd[:1], *thin[:1])]


def _picks_a_path(idea: Idea) -> bool:
    """A float seldom does, and several keywords together take no path that one of them does not."""
    forms = idea["departure"].get("values", {}).values()
    return " and " not in idea["explored"] and not any(type(form[-1]) is float for form in forms)


varied = followed


def check(runs: Runs) -> Iterator[Remark]:
    if isinstance(runs.example.domain, Departed):
        yield from [COVERS] * runs.comparison.judged
    elif "keywords" not in runs.contract.keep and not runs.comparison.failed and (keywords := _keywords(runs)):
        ideas = {each.name: list(islice(_ideas(runs, each), _MOST_VALUES)) for each in keywords}
        alone = [found[turn] for turn in range(_MOST_VALUES) for found in ideas.values() if turn < len(found)]
        firsts = [found[0] for found in ideas.values() if found and not found[0].get("lenient")]
        firsts = [idea for idea in firsts if " as " not in idea["explored"]]
        groups = [firsts] * (len(firsts) > 2) + list(combinations(firsts, 2))  # type: ignore[operator]
        together = (idea for idea in map(_together, groups) if tried(runs, idea))
        padded = _with_sentinels(runs, keywords, ideas)
        yield Fact(_NAME, [*alone[:_MOST_ALONE], *islice(together, _MOST_PAIRS), *islice(padded, _MOST_PAIRS)])
        if len(alone) > _MOST_ALONE:
            yield Omitted.CHECK(f"{_MOST_ALONE} of {len(alone)} other values of the keywords were tried")
        for each in keywords:
            if each.value is None and not (ideas[each.name] or each.ignored or each.fixed):
                yield Omitted.CHECK(f"{each.name} was always None, since no value was found that the reference takes")


def _together(ideas: Any) -> Idea:
    departure: dict[str, Any] = {}
    for idea in ideas:
        departure |= {key: departure.get(key, {}) | changes for key, changes in idea["departure"].items()}
    return {"departure": departure, "explored": " and ".join(idea["explored"] for idea in ideas)}


def _with_sentinels(runs: Runs, keywords: list["Keyword"], ideas: Mapping[str, list[Idea]]) -> Iterator[Idea]:
    """Such as class weights with ignored labels. The keyword that names the sentinel stays."""
    for sentinel in islice(sentinels(runs), 1):
        (terms,) = sentinel["departure"]["terms"].values()
        others = [ideas[x.name][:2] for x in keywords if type(x.value) is not int or x.value not in terms["also"]]
        for idea in (each for turn in zip_longest(*others) for each in turn if each):
            if not idea.get("lenient") and " as " not in idea["explored"]:
                both = _together([idea, sentinel])
                yield from [both] if tried(runs, both) else []


@dataclass
class Keyword:
    name: str
    value: Any  # as passed, or else the default
    passed: bool
    fixed: bool  # by `params`
    ignored: bool  # by the reference
    declared: list[Parameter]  # by the function and then the reference, where they name it
    compared: list[tuple[str, Any]]
    kinds: list[Any]  # what its annotations allow: classes and literal values

    @property
    def may_be_none(self) -> bool:
        own = self.declared[:1]
        return any(each.default is None or type(None) in _kinds(each.annotation) for each in own)


def _keywords(runs: Runs) -> list[Keyword]:
    contract, example, domain = runs.contract, runs.example, runs.example.domain
    sides = [callable_of(each) for each in (contract.function, contract.reference) if each is not None]
    declared = [_parameters(side) for side in sides]
    passed = dict(zip(domain.positional, domain.blanks.args, strict=True)) | domain.blanks.kwargs | example.params
    spared = {*contract.keep, contract.random, *(name.partition(".")[0] for name in domain.sized)}
    named = {name for each in declared for name, x in (each or {}).items() if x.default is not x.empty}
    names = [x for x in dict.fromkeys([*passed, *sorted(named)]) if x not in spared]
    names = [x for x in names if x in named or not isinstance(passed[x], Blank)]
    codes, found = [Code(side) for side in sides] if names else [], []
    for name in names:
        own = [_parameter(name, each, domain.positional) for each in declared]
        if name in passed or all(map(_takes, [name] * 2, declared, codes, [len(domain.positional)] * 2)):
            known = [each for each in own if each is not None]
            compared = [x for code, each in zip(codes, own, strict=True) for x in code.comparisons(_name(each, name))]
            value = passed[name] if name in passed else known[-1].default
            ignored = own[-1] is not None and codes[-1].ignores(own[-1].name)
            kinds = [kind for each in known for kind in _kinds(each.annotation)]
            found.append(Keyword(name, value, name in passed, name in domain.params, ignored, known, compared, kinds))
    return found


def _name(parameter: Parameter | None, otherwise: str) -> str:
    return parameter.name if parameter else otherwise


def _parameters(function: Any) -> Mapping[str, Parameter] | None:
    for evaluated in (True, False):
        with suppress(Exception):  # an annotation may name anything, and a built-in has no signature
            return inspect.signature(function, eval_str=evaluated).parameters
    return None


def _parameter(name: str, declared: Mapping[str, Parameter] | None, positional: tuple[str, ...]) -> Parameter | None:
    if name not in positional:
        return (declared or {}).get(name)
    placed = [x for x in (declared or {}).values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return next(iter(placed[positional.index(name) :]), None)


def _takes(name: str, declared: Mapping[str, Parameter] | None, code: Code, count: int) -> bool:
    """Whether the name is free to pass after `count` positional arguments. `**_` swallows a keyword, and takes none."""
    if declared is None:
        return True
    if name in declared:
        kind = declared[name].kind
        is_free = kind is Parameter.POSITIONAL_OR_KEYWORD and list(declared).index(name) >= count
        return is_free or kind is Parameter.KEYWORD_ONLY
    return any(each.kind is each.VAR_KEYWORD and not code.ignores(each.name) for each in declared.values())


def _kinds(annotation: Any) -> list[Any]:
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return list(annotation)
    if typing.get_origin(annotation) in (typing.Literal, typing.Union, type(int | None)):
        return [kind for each in typing.get_args(annotation) for kind in _kinds(each)]
    return [] if annotation is Parameter.empty else [annotation]


def _ideas(runs: Runs, keyword: Keyword) -> Iterator[Idea]:
    """Those that the reference takes. A number must also leave its results finite."""
    name, value, example = keyword.name, keyword.value, runs.example
    if isinstance(value, Blank):
        needed = any(name in further_arguments(each.prepare) for each in example.domain.operands.values())
        idea = {"departure": {"absent": {name: True}}, "explored": f"with {name}=None"}
        if keyword.may_be_none and name in example.arguments and not example.domain.operands[name].optional:
            yield from [idea] if not (needed or keyword.ignored) and tried(runs, idea) else []
        return
    if (plain := asked(runs, example)) is None:
        return
    taken = {repr(value)}
    others = [] if keyword.fixed else [(each, f"with {name}={each!r}") for each in _values(keyword, example)]
    guesses = value is None and not (keyword.fixed or keyword.ignored or _choices(keyword, example))
    yield from (found := list(guessed(runs, name, keyword.kinds)) if guesses else [])
    numbers = [idea["departure"]["values"][name][-1] for idea in found if "values" in idea["departure"]]
    others += [(each, f"with {name}={each!r}") for each in _signed(keyword, next(iter(numbers), value))]
    for other, text in [*others, *_retyped(keyword, example)]:
        with suppress(TypeError):
            idea = {"departure": {"values": {name: written(other)}}, "explored": text}
            if repr(other) not in taken and (answer := tried(runs, idea)):
                taken.add(repr(other))
                yield from [idea] * (answer.is_finite or not plain.is_finite or type(other) not in (int, float))


def _signed(keyword: Keyword, number: Any) -> list[Any]:
    """Zero and a negative number where the name allows them; and zero for a None, which `if x:` takes it for."""
    if type(number) not in (int, float) or keyword.fixed or keyword.ignored:
        return []
    if _SIGNED.fullmatch(keyword.name) and ("gt", 0) not in keyword.compared:  # there it only switches something on
        return [-2, 0] if type(number) is int else [-0.75, 0.0]
    return [type(number)(0)] * (keyword.value is None and bool(_MAY_BE_ZERO.fullmatch(keyword.name)))


def _values(keyword: Keyword, example: Example) -> Iterator[Any]:
    value = keyword.value
    if keyword.ignored and (_BARGAIN.search(keyword.name.lower()) or (keyword.passed and type(value) is not bool)):
        return
    if type(value) is int and _shapes_count_on(value, example):
        return
    yield from _choices(keyword, example)
    rank = max((each.dim() for each in example.tensors.values()), default=0)
    if type(value) in (list, tuple) and value and {*map(type, value)} == {int} and not keyword.ignored:
        yield from map(
            type(value), _other_axes(value, rank) if _AXIS.fullmatch(keyword.name) else _uneven(value, example)
        )
    elif type(value) is int and _AXIS.fullmatch(keyword.name):
        yield from sorted(range(-rank, rank), key=lambda axis: ((axis - value) % rank == 0, axis < 0))
    elif type(value) in (int, float) and not keyword.ignored:
        is_real = type(value) is float or float in keyword.kinds
        yield from _moved(float(value)) if is_real else _counted(value, example, keyword.name)
    if type(value) in (int, float) or (value is None and not keyword.ignored):
        bounds = (x for test, x in keyword.compared if type(x) in (int, float) and test != "key")
        bounds = (x for x in bounds if not keyword.ignored or x > 0)
        yield from (float(x) if type(value) is float else x for x in bounds if value is not None and x != value)
    if not keyword.ignored:
        yield from (each.default for each in keyword.declared[:1] if each.default is not each.empty)
        yield from [None] * keyword.may_be_none


def _choices(keyword: Keyword, example: Example) -> list[Any]:
    """For an argument that is no quantity."""
    value = keyword.value
    found: list[Any] = [each for each in keyword.kinds if isinstance(each, str | Enum | int)]
    if type(value) is bool or bool in keyword.kinds:
        found += [True, False]
    if isinstance(value, Enum):
        found += list(type(value))
    if value is None or isinstance(value, str | torch.dtype):
        found += [each for _, each in keyword.compared if isinstance(each, str | Enum | torch.dtype)]
        found += _TORCHS_WORDS.get(keyword.name, ())
    if re.fullmatch(r"out\w*_dtype", keyword.name) and not keyword.ignored:
        found += [torch.float32, torch.bfloat16]
    return found


def _moved(value: float) -> list[float]:
    """Large enough to show, on the same side of 0 and 1, and exact in every dtype."""
    if abs(value) < _EPSILON:
        return [0.25]
    if value == 1:
        return [0.625, 1.75]
    if 0 < value < 1:
        return [0.75 if value <= 0.5 else 0.375]
    return [torch.tensor(value * 0.375).bfloat16().item()]


def _counted(value: int, example: Example, name: str = "") -> list[int]:
    """A count that equals a size may say how much there is, so it only falls. A block stays a power of two."""
    sizes = {size for tensor in example.tensors.values() for size in tensor.shape}
    more = 2 * value if _BLOCK.search(name) and value.bit_count() == 1 else value + 1
    return [1, 3] if value <= 0 else [2, 3] if value == 1 else [value // 2, *[more] * (value not in sizes)]


def _shapes_count_on(value: int, example: Example) -> bool:
    """As scales are laid out for one size of block. A reference may take another by cutting something short."""
    domain = example.domain
    sizes = [*(axis for axes in domain.signature.inputs for axis in axes), *(x.below for x in domain.operands.values())]
    return any(re.search(rf"//{value}\b" if "//" in str(x) else rf"^{value}\*\w+\+1$", str(x)) for x in sizes)


def _other_axes(axes: Sequence[int], rank: int) -> list[Sequence[int]]:
    """To torch's reductions an empty list means every axis."""
    from_the_other_end = [axis - rank if axis >= 0 else axis + rank for axis in axes]
    return [from_the_other_end, [0], [], range(rank)[::-1], [*axes[1:], axes[0]], [0, -1]]


def _uneven(values: Sequence[int], example: Example) -> list[Sequence[int]]:
    """Equal strides or paddings hide a mix-up of height and width."""
    other = _counted(values[0], example)[-1]
    return [[other, *values[1:]], [*values[1:], other]] if len(values) > 1 and len({*values}) == 1 else []


def _retyped(keyword: Keyword, example: Example) -> Iterator[tuple[Any, str]]:
    """The same value in a type that torch takes for it."""
    name, value = keyword.name, keyword.value
    if keyword.ignored or example.domain.depends_on_sizes(name):
        return
    if type(value) is float and value.is_integer() and abs(value) < 2**31:
        yield int(value), f"with {name} as an int"
    if type(value) is int and float in keyword.kinds:
        yield float(value), f"with {name} as a float"
    if type(value) in (list, tuple):
        other = tuple if type(value) is list else list
        yield other(value), f"with {name} as a {other.__name__}"
    # An annotation or a default says that a Python number is meant, and nobody computes an epsilon.
    says_number = any(float in _kinds(x.annotation) or type(x.default) is float for x in keyword.declared)
    if type(value) is float and abs(value) > _EPSILON and (torch.Tensor in keyword.kinds or not says_number):
        promised = ", as its annotation allows" * (torch.Tensor in keyword.kinds)
        yield torch.tensor(value, dtype=torch.float64), f"with {name} {AS_TENSOR}{promised}"
