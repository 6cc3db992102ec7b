"""What each example is for. A run works through a table of aims, so that it covers every class on purpose.

An aim fixes the classes; Hypothesis draws the rest. Past the table, the classes are drawn too. Example `i` depends
only on the contract, the seed and `i`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from hypothesis import strategies as st

from verify.fuzz.contract import DEFAULT_EXAMPLES, Dim
from verify.fuzz.inputs.case import Argument, Case, Launching, make_argument
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.drawing import Draw, draw_seeded, pick
from verify.fuzz.inputs.dtypes import DIFFERENTIABLE, FLOATS, dtype_name
from verify.fuzz.inputs.layouts import CONTIGUOUS, EXPANDED, FAR, FAR_COLUMNS, FAR_ROWS, LAYOUTS, VARIANTS, Layout
from verify.fuzz.inputs.shapes import PRIMES, SHAPES, dimensions, draw_sizes
from verify.fuzz.inputs.signature import ANY_RANK, Sizes, expand, names_in, size_of
from verify.fuzz.inputs.values import NORMAL, VALUES, Fill
from verify.fuzz.survey import Survey

MIXED = "mixed"  # each operand draws its own layout
_MIXABLE = [layout for layout in LAYOUTS if layout != EXPANDED]  # an expanded axis would wipe out the values' pattern
_SEEDS = st.integers(0, 2**32 - 1)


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
    rank: int | None = None  # of `...`
    variant: int | None = None  # of the layout
    gradients: str = "all"  # which operands ask for one: "all", "some" or "none"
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
    Aim(values="high", scale=1e10),
    Aim(values="negative", scale=1e5, alone=True),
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
    Aim("long", "ramp", 1),
    Aim(values="zero rows", alone=True),
    Aim(values="landmarks"),
]
_LAYOUTS = [
    Aim(layout="transposed", variant=0),
    Aim("tiles"),
    Aim(layout="sliced"),
    Aim("aligned", layout=CONTIGUOUS, specialised=True),
    Aim(layout="stepped", variant=0),
    Aim("ones", specialised=True),
    Aim(layout=EXPANDED, variant=0),
    Aim(gradients="none"),
    Aim("three or more", layout=FAR_ROWS),
    Aim("aligned ragged", layout="offset", specialised=True),
    Aim("tiny"),
    Aim("aligned ragged", layout="sliced", variant=1, specialised=True),
    Aim("many tiles", layout=CONTIGUOUS),
    Aim("block"),
    Aim("tiles", layout="transposed", variant=1),
    Aim("before a block"),
    Aim(layout=EXPANDED, variant=1, alone=True),
    Aim(gradients="some"),
    Aim(layout=EXPANDED, variant=2),
    Aim(layout=FAR_COLUMNS),
]
_EACH_DIMENSION = [
    Aim("empty"),
    Aim("huge", "spike", 1e5),
    Aim("one", layout=CONTIGUOUS, specialised=True),
    Aim("past a block"),
]
_USUAL_SHAPES = ["short", "short", "tiles", "long"]
_COSTLY_SHAPES = ["huge", "longer", "many tiles"]
_CHEAP_SHAPES = [name for name in SHAPES if name not in (*_COSTLY_SHAPES, "vast", "limit")]
_ALL_SHAPES = (_CHEAP_SHAPES + [*_USUAL_SHAPES, "any size"] * 3) * 4 + _COSTLY_SHAPES
_EXTRA_SHAPES = ("tiles", "long")  # on which each autotune config gets its turn
_LARGEST_LIMIT = 2**18


class Schedule:
    def __init__(self, domain: Domain, survey: Survey, seed: int, gradients: bool) -> None:
        self.domain, self.survey, self.seed, self.gradients = domain, survey, seed, gradients
        # float32 shows short constants that half precision hides, and float64 is slow to judge.
        self.main_dtype = "float32" if "float32" in domain.dtypes else domain.dtypes[0]
        self.maskable = [name for name in domain.operands if name not in survey.unmaskable]
        self.aims = self._table()
        self.default_examples = max(DEFAULT_EXAMPLES, len(self.aims))

    def case(self, index: int, turn: int = 0) -> Case:
        """Each turn is another example for the same aim. Raises Undrawable if the contract leaves none."""

        def draw_case(draw: Draw) -> Case:
            aim = self.aims[index] if index < len(self.aims) else self._any_aim(draw, index)
            return self._draw_case(draw, aim, index)

        return draw_seeded(draw_case, f"{self.seed}/{index}/{turn}")

    def config_cases(self, config: int) -> list[Case]:
        aims = [Aim(shape, config=config) for shape in _EXTRA_SHAPES]
        return [draw_seeded(partial(self._draw_case, aim=aim, index=config), f"{self.seed}/{aim}") for aim in aims]

    def _table(self) -> list[Aim]:
        domain = self.domain
        names = dimensions(domain, min(domain.ranks[-1], 2))
        each_dimension = [replace(aim, focus=name) for aim in _EACH_DIMENSION for name in names]
        each_dimension += [
            Aim("limit", focus=name)
            for name, dim in domain.dims.items()
            if isinstance(dim.max, int) and dim.max <= _LARGEST_LIMIT
        ]
        each_dimension += [Aim("long", "leading mask", alone=True, operand=name) for name in self.maskable[1:]]
        if domain.signature.inputs[0] == (ANY_RANK,) and 1 in domain.ranks:  # flattening a far matrix would copy it
            each_dimension.append(Aim(layout=FAR_ROWS, rank=1))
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

    def _any_aim(self, draw: Draw, index: int) -> Aim:
        """Until the default count is reached, new shapes and specialisations are kept few: each is a compile."""
        thorough = index >= DEFAULT_EXAMPLES
        foci = dimensions(self.domain, self.domain.ranks[0])
        return Aim(
            shape=pick(draw, _ALL_SHAPES if thorough else _USUAL_SHAPES),
            values=pick(draw, [*VALUES, *[NORMAL] * 6]),
            layout=pick(draw, [*LAYOUTS, *[MIXED] * 6]),
            specialised=pick(draw, [False] * 9 + [thorough]),
            focus=pick(draw, [*foci, *[None] * max(len(foci), 1)]),
            dtype=pick(draw, [self.main_dtype, *self.domain.dtypes]),
            alone=pick(draw, [False, True]),
            gradients=pick(draw, ["all"] * 4 + ["some", "none"]),
        )

    def _draw_case(self, draw: Draw, aim: Aim, index: int) -> Case:
        domain = self.domain
        rank = self._draw_rank(draw, aim) if aim.rank is None else aim.rank
        focus = aim.focus or self._draw_focus(draw, aim, rank)
        sizes = draw_sizes(draw, domain, aim.shape, focus, rank, self.survey.costs)
        dtype = aim.dtype or self.main_dtype
        arguments = _draw_arguments(draw, domain, aim, self._draw_chosen(draw, aim, dtype), sizes, dtype, focus)
        for name, argument in arguments.items():
            able = self.gradients and domain.operands[name].grad and dtype_name(argument.data.dtype) in DIFFERENTIABLE
            wanted = pick(draw, [False, True]) if aim.gradients == "some" else aim.gradients == "all"
            arguments[name] = replace(argument, requires_grad=able and wanted)
        seed = draw(_SEEDS)
        incoming = aim.layout if aim.layout in LAYOUTS else _MIXABLE[index % len(_MIXABLE)]
        varies = dtype == self.main_dtype or aim.specialised  # each config in each dtype is a compile
        config = aim.config if aim.config is not None else index if varies else domain.dtypes.index(dtype)
        return Case(
            dtype,
            sizes,
            arguments,
            domain.draw_params(sizes, seed),
            seed,
            Layout(incoming, _draw_variant(draw, aim)),
            Launching(aim.specialised, config, tuning=index % 4 == 3),
        )

    def _draw_rank(self, draw: Draw, aim: Aim) -> int:
        domain = self.domain
        ranks = [rank for rank in domain.ranks if aim.focus is None or aim.focus in dimensions(domain, rank)]
        if aim.layout in FAR:  # the least that gives rows and columns
            return next((rank for rank in ranks if rank + len(domain.signature.inputs[0]) > 2), ranks[-1])
        return ranks[0] if aim.shape == "ones" else pick(draw, [rank for rank in ranks if rank] or ranks)

    def _draw_chosen(self, draw: Draw, aim: Aim, dtype: str) -> list[str]:
        """The operands that get the aim's values and layout."""
        operands = self.domain.operands
        if aim.operand is not None:
            return [aim.operand]
        if VALUES[aim.values].masks:
            return self.maskable[:1] if aim.alone else self.maskable
        floats = [name for name, operand in operands.items() if set(operand.dtype or [dtype]) & set(FLOATS)]
        return [pick(draw, floats[:1] + floats or list(operands))] if aim.alone else list(operands)

    def _draw_focus(self, draw: Draw, aim: Aim, rank: int) -> str | None:
        """A dimension along which elements act on each other, or else most often the last of the first operand."""
        domain = self.domain
        sizes = dict.fromkeys(dimensions(domain, rank), 0)
        axes = [axis for operand in domain.signature.inputs for axis in reversed(expand(operand, sizes))]
        names = [name for axis in axes for name in names_in(axis)]
        if not names:
            return None
        if aim.shape == "many tiles":  # grouped launch orders go wrong along the rows of tiles
            return names[min(1, len(names) - 1)]
        free = [name for name in dict.fromkeys(names) if not domain.dims.get(name, Dim()).among] or names
        coupled = [name for name in self.survey.coupled if name in free]
        return pick(draw, coupled or [*free[:1] * len(free), *free])


def _interleaved(groups: Sequence[Sequence[Aim]]) -> list[Aim]:
    """Each group spread evenly over the whole, so that a short run gets the head of every group."""
    spread = [(at / len(group), aim) for group in groups for at, aim in enumerate(group)]
    return [aim for _, aim in sorted(spread, key=lambda pair: pair[0])]


def _draw_variant(draw: Draw, aim: Aim) -> int:
    return pick(draw, range(VARIANTS)) if aim.variant is None else aim.variant


def _draw_arguments(
    draw: Draw, domain: Domain, aim: Aim, chosen: list[str], sizes: Sizes, dtype: str, focus: str | None
) -> dict[str, Argument]:
    scale = pick(draw, VALUES[aim.values].scales) if aim.scale is None else aim.scale
    arguments = {}
    for name, axes in zip(domain.operands, domain.signature.inputs, strict=True):
        along = [at for at, axis in enumerate(expand(axes, sizes)) if focus in names_in(axis)]
        values = (aim.values, scale) if name in chosen else (NORMAL, 1.0)
        if aim.layout in FAR and domain.operands[name].below is not None:
            values = ("landmarks", 1.0)  # only the last index overflows, and these hold it
        fill = Fill(*values, seed=draw(_SEEDS), axis=along[-1] if along else -1)
        allowed = domain.layouts(name)
        far = aim.layout in FAR and _may_be_far(domain, name, aim.layout, axes, sizes)
        if far or (aim.layout in allowed and name in chosen):
            layout = aim.layout
        else:
            mixable = [layout for layout in allowed if layout in _MIXABLE and aim.layout == MIXED] or allowed[:1]
            layout = pick(draw, [mixable[0], *mixable])
        own_dtype = pick(draw, domain.operands[name].dtype or [dtype])
        arguments[name] = make_argument(domain, name, sizes, own_dtype, fill, Layout(layout, _draw_variant(draw, aim)))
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
