"""What each example is for. A run works through a table of aims, so that it covers every class on purpose.

An aim fixes the classes; Hypothesis draws the rest. Past the table, the classes are drawn too. Example `i` depends
only on the contract, the seed and `i`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from hypothesis import strategies as st

from verify.fuzz.contract import DEFAULT_EXAMPLES, Dim
from verify.fuzz.inputs.case import Argument, Case, Launching, make_argument
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.drawing import draw_seeded
from verify.fuzz.inputs.dtypes import FLOATS
from verify.fuzz.inputs.layouts import CONTIGUOUS, EXPANDED, FAR, FAR_COLUMNS, FAR_ROWS, LAYOUTS, VARIANTS, Layout
from verify.fuzz.inputs.shapes import PRIMES, SHAPES, dimensions, drawn_sizes
from verify.fuzz.inputs.signature import ANY_RANK, Sizes, expand, names_in, size_of
from verify.fuzz.inputs.values import NORMAL, VALUES, Fill
from verify.fuzz.survey import Survey

MIXED = "mixed"  # each operand draws its own layout
_MIXABLE = [layout for layout in LAYOUTS if layout != EXPANDED]  # an expanded axis would wipe out the values' pattern
_SEEDS = st.integers(0, 2**32 - 1)
_VARIANTS = st.integers(0, VARIANTS - 1)


@dataclass(frozen=True)
class Aim:
    shape: str = "short"
    values: str = NORMAL
    scale: float | None = None  # drawn from the class's own if None
    layout: str = MIXED
    specialised: bool = False
    focus: str | None = None  # by default one of the dimensions along which elements act on each other
    dtype: str | None = None  # by default the main one
    alone: bool = False  # only one operand gets the values; the others are normal
    operand: str | None = None  # which one; by default the first, for a mask, or else any
    config: int | None = None


# In the main dtype, on short rows, where budgets are tightest.
_SHORT = [
    Aim(layout=CONTIGUOUS),
    Aim(values="large", scale=300),
    Aim(values="offset", scale=3000),
    Aim(values="small", scale=1e-3),
    Aim(values="negative", scale=1),
    Aim(values="landmarks"),
    Aim(values="masked", alone=True),
    Aim(values="zero rows", alone=True),
    Aim(values="tiny", scale=1e-5),
    Aim(values="large", scale=6),
    Aim(values="ties"),
    Aim(values="nan", alone=True),
    Aim(values="negative", scale=200, alone=True),
    Aim(values="wide"),
    Aim(values="huge", scale=1e10),
    Aim(values="constant"),
    Aim(values="large", scale=40, alone=True),
    Aim(values="tiny", scale=1e-15),
    Aim(values="near one"),
    Aim(values="zeros"),
    Aim(values="negative", scale=1e10, alone=True),
    Aim(values="infinite", alone=True),
    Aim(values="subnormal"),
    Aim(values="extreme"),
]
# In the main dtype, on rows of several blocks, where state is carried from block to block.
_LONG = [
    Aim("long"),
    Aim("long", "leading mask", alone=True),
    Aim("long", "ties"),
    Aim("long", "ramp", 30),
    Aim("long", "spike", 120),
    Aim("long", "offset", -300),
    Aim("long", "near one"),
    Aim("long", "cancelling"),
    Aim("longer", "leading mask", alone=True),
    Aim("longer", "ties"),
]
# In each other dtype: what a narrow intermediate or accumulator gets wrong.
_NARROW = [
    Aim(),
    Aim(values="large", scale=300),
    Aim("huge", "offset", 30),
    Aim("aligned", layout=CONTIGUOUS, specialised=True),
    Aim("long", "positive", 1),
    Aim("tiles"),
    Aim(values="huge", scale=1e5),
    Aim(values="offset", scale=-300),
    Aim(values="tiny", scale=1e-5),
    Aim(values="large", scale=6),
    Aim(values="masked", alone=True),
    Aim(values="zero rows", alone=True),
    Aim(values="landmarks"),
]
_LAYOUTS = [
    Aim(layout="transposed"),
    Aim("tiles"),
    Aim(layout="sliced"),
    Aim("aligned", layout=CONTIGUOUS, specialised=True),
    Aim(layout="stepped"),
    Aim("ones", specialised=True),
    Aim(layout=EXPANDED),
    Aim(layout=FAR_ROWS),
    Aim("aligned ragged", layout="offset", specialised=True),
    Aim("tiny"),
    Aim("aligned ragged", layout="sliced", specialised=True),
    Aim("many tiles", layout=CONTIGUOUS),
    Aim("block"),
    Aim("tiles", layout="transposed"),
    Aim("before a block"),
    Aim(layout=EXPANDED, alone=True),
    Aim(layout=FAR_COLUMNS),
]
_EACH_DIMENSION = [
    Aim("past a block"),
    Aim("empty"),
    Aim("one", layout=CONTIGUOUS, specialised=True),
    Aim("huge", "spike", 1e5),
]
_COMMON_SHAPES = [name for name in SHAPES if name not in ("huge", "vast", "limit", "many tiles", "longer")]
_MORE_SHAPES = ["short", "tiles", "any size", "long"]
_EXTRA_SHAPES = ("tiles", "long")  # on which each autotune config gets its turn
_LARGEST_LIMIT = 2**18


class Schedule:
    def __init__(self, domain: Domain, survey: Survey, seed: int, gradients: bool) -> None:
        self.domain, self.survey, self.seed, self.gradients = domain, survey, seed, gradients
        # float32 shows short constants that half precision hides, and float64 is slow to judge.
        self.main_dtype = "float32" if "float32" in domain.dtypes else domain.dtypes[0]
        self.aims = self._table()
        self.default_examples = max(DEFAULT_EXAMPLES, len(self.aims))

    def case(self, index: int) -> Case:
        """Raises Undrawable if the contract leaves no example for this aim."""
        aim = st.just(self.aims[index]) if index < len(self.aims) else self._any_aim(index)
        return draw_seeded(aim.flatmap(lambda drawn: _cases(self, drawn, index)), f"{self.seed}/{index}")

    def config_cases(self, config: int) -> list[Case]:
        aims = [Aim(shape, config=config) for shape in _EXTRA_SHAPES]
        return [draw_seeded(_cases(self, aim, turn), f"{self.seed}/{aim}") for turn, aim in enumerate(aims)]

    def _table(self) -> list[Aim]:
        domain = self.domain
        names = dimensions(domain, min(domain.ranks[-1], 2))
        each_dimension = [replace(aim, focus=name) for aim in _EACH_DIMENSION for name in names]
        each_dimension += [
            Aim("limit", focus=name)
            for name, dim in domain.dims.items()
            if isinstance(dim.max, int) and dim.max <= _LARGEST_LIMIT
        ]
        matrices = [name for name, axes in zip(domain.operands, domain.signature.inputs, strict=True) if len(axes) > 1]
        each_dimension += [Aim("long", "leading mask", alone=True, operand=name) for name in matrices[1:]]
        if len(names) == 1:
            each_dimension.append(Aim("vast", "spike", 1e5, layout=CONTIGUOUS))
        others = [dtype for dtype in domain.dtypes if dtype != self.main_dtype]
        # float16 has the narrowest range, so it takes every aim. The rest share one turn at each, the first apart.
        sharing = [dtype for dtype in others if dtype != "float16"]
        narrow = [replace(_NARROW[0], dtype=dtype) for dtype in others or [self.main_dtype]]
        for aim, dtype in zip(_NARROW[1:], cycle(sharing or [None])):
            takers = ["float16"] * ("float16" in others) + [dtype] * (dtype is not None)
            narrow += [replace(aim, dtype=taker) for taker in takers or [self.main_dtype]]
        first = [_SHORT[0], *narrow[: len(others)]]
        return first + _interleaved(
            [_SHORT[1:], _LONG, narrow[len(others) :], _LAYOUTS, each_dimension, list(map(Aim, PRIMES))]
        )

    def _any_aim(self, index: int) -> st.SearchStrategy[Aim]:
        """Until the default count is reached, new shapes and specialisations are kept few: each is a compile."""
        thorough = index >= DEFAULT_EXAMPLES
        shapes = (
            [*_COMMON_SHAPES, *_MORE_SHAPES * 4] * 4 + ["huge", "longer", "many tiles"]
            if thorough
            else ["short", "short", "tiles", "long"]
        )
        foci = dimensions(self.domain, self.domain.ranks[0])
        return st.builds(
            Aim,
            shape=st.sampled_from(shapes),
            values=st.sampled_from([*VALUES, *[NORMAL] * 6]),
            layout=st.sampled_from([*LAYOUTS, *[MIXED] * 6]),
            specialised=st.sampled_from([False] * 9 + [thorough]),
            focus=st.sampled_from([*foci, *[None] * max(len(foci), 1)]),
            dtype=st.sampled_from([self.main_dtype, *self.domain.dtypes]),
            alone=st.booleans(),
        )


def _interleaved(groups: Sequence[Sequence[Aim]]) -> list[Aim]:
    """Each group spread evenly over the whole, so that a short run gets the head of every group."""
    spread = [(at / len(group), aim) for group in groups for at, aim in enumerate(group)]
    return [aim for _, aim in sorted(spread, key=lambda pair: pair[0])]


@st.composite
def _cases(draw: st.DrawFn, schedule: Schedule, aim: Aim, index: int) -> Case:
    domain = schedule.domain
    ranks = [rank for rank in domain.ranks if aim.focus is None or aim.focus in dimensions(domain, rank)]
    rank = draw(st.sampled_from(ranks[:1] if aim.shape == "ones" else [rank for rank in ranks if rank] or ranks))
    focus = aim.focus or _focus(draw, schedule, aim, rank)
    sizes = draw(drawn_sizes(domain, aim.shape, focus, rank, schedule.survey.growth).filter(lambda s: s is not None))
    assert sizes is not None
    dtype = aim.dtype or schedule.main_dtype
    arguments = draw(drawn_arguments(domain, aim, sizes, dtype, focus))
    # Most examples ask for every gradient, some for only a few, and some run as inference does.
    wants = draw(st.sampled_from(["all"] * 4 + ["some", "none"])) if index else "all"
    for name, argument in arguments.items():
        able = schedule.gradients and domain.operands[name].grad and argument.data.is_floating_point()
        if able and argument.data.element_size() > 1 and (wants == "all" or (wants == "some" and draw(st.booleans()))):
            arguments[name] = replace(argument, requires_grad=True)
    seed = draw(_SEEDS)
    incoming = CONTIGUOUS if aim.specialised or not index else LAYOUTS[index % len(LAYOUTS)]
    varies = dtype == schedule.main_dtype or aim.specialised  # each config in each dtype is a compile
    config = aim.config if aim.config is not None else index if varies else domain.dtypes.index(dtype)
    return Case(
        dtype,
        sizes,
        arguments,
        draw_seeded(domain.param_strategy(sizes), seed),
        seed,
        Layout(incoming, draw(_VARIANTS)),
        Launching(aim.specialised, config, tuning=index % 4 == 3),
    )


def _focus(draw: st.DrawFn, schedule: Schedule, aim: Aim, rank: int) -> str | None:
    """A dimension along which elements act on each other, or else the last of the first operand."""
    domain = schedule.domain
    sizes = dict.fromkeys(dimensions(domain, rank), 0)
    axes = [
        name for operand in domain.signature.inputs for axis in expand(operand, sizes)[::-1] for name in names_in(axis)
    ]
    if not axes:
        return None
    if aim.shape == "many tiles":  # grouped launch orders go wrong along the rows of tiles
        return axes[min(1, len(axes) - 1)]
    free = [name for name in dict.fromkeys(axes) if not domain.dims.get(name, Dim()).among] or axes
    coupled = [name for name in schedule.survey.coupled if name in free]
    return draw(st.sampled_from(coupled or [*free[:1] * len(free), *free]))


@st.composite
def drawn_arguments(
    draw: st.DrawFn, domain: Domain, aim: Aim, sizes: Sizes, dtype: str, focus: str | None
) -> dict[str, Argument]:
    names = list(domain.operands)
    floats = [name for name in names if set(domain.operands[name].dtype or [dtype]) & set(FLOATS)] or names
    chosen = names
    if aim.alone:
        chosen = [aim.operand or draw(st.sampled_from(floats[:1] + ([] if VALUES[aim.values].masks else floats)))]
    scale = draw(st.sampled_from(VALUES[aim.values].scales)) if aim.scale is None else aim.scale
    variant = draw(_VARIANTS)
    arguments = {}
    for name, axes in zip(names, domain.signature.inputs, strict=True):
        along = [at for at, axis in enumerate(expand(axes, sizes)) if focus in names_in(axis)]
        values = (aim.values, scale) if name in chosen else (NORMAL, 1.0)
        fill = Fill(*values, seed=draw(_SEEDS), axis=along[-1] if along else -1)
        allowed = domain.layouts(name)
        if aim.layout in FAR:
            layout = aim.layout if _may_be_far(domain, name, aim.layout, axes, sizes) else allowed[0]
        elif aim.layout in allowed and (name in chosen or aim.values != NORMAL):
            layout = aim.layout
        else:
            mixable = [layout for layout in allowed if layout in _MIXABLE and aim.layout == MIXED] or allowed[:1]
            layout = draw(st.sampled_from(mixable[:1] + mixable))
        own_variant = variant if aim.specialised else draw(_VARIANTS)
        own_dtype = draw(st.sampled_from(domain.operands[name].dtype or [dtype]))
        arguments[name] = make_argument(domain, name, sizes, own_dtype, fill, Layout(layout, own_variant))
    return arguments


def _may_be_far(domain: Domain, name: str, layout: str, axes: Sequence[str], sizes: Sizes) -> bool:
    """Whether a real tensor that the contract allows could have such offsets."""
    # Beside a matrix, a vector runs along its columns; on its own it has rows.
    has_rows = len(expand(axes, sizes)) > 1
    matrices = any(len(shape) > 1 for shape in domain.shapes(sizes))
    if layout == FAR_ROWS:
        like = "sliced" if has_rows else None if matrices else "stepped"
    else:
        like = "stepped" if matrices else None
    if like not in domain.layouts(name):
        return False
    if ANY_RANK in axes:
        return True
    limits = {name: max(dim.among) if dim.among else dim.max for name, dim in domain.dims.items()}
    largest = {name: limit if isinstance(limit, int) else 2**31 for name, limit in limits.items()}
    elements = 1
    for axis in axes:
        elements *= abs(size_of(axis, largest))
    return elements >= 2**31
