"""Draws from Hypothesis strategies that depend on a seed and on nothing else.

Hypothesis's own source of choices mixes in constants from whichever local modules are imported, and its engine
cannot run inside a user's `@given` test. This one gives the same example in the command, in pytest and in a worker.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from random import Random
from typing import Any, TypeVar

from hypothesis.control import BuildContext
from hypothesis.errors import StopTest, UnsatisfiedAssumption
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.conjecture.providers import PrimitiveProvider
from hypothesis.strategies import SearchStrategy, integers

Value = TypeVar("Value")
Draw = Callable[[SearchStrategy[Any]], Any]

_TRIES = 20
_ENDPOINT_SHARE = 0.2
_UNBOUNDED_SPAN = 100
_WIDE_RANGE, _SEED_RANGE = 200, 2**31  # between them, uniform draws would miss the ends; seeds must not repeat


class Undrawable(Exception):
    """The strategy rejected every try."""


class _SeededChoices(PrimitiveProvider):
    """Uniform choices, with a share of each range's two ends."""

    def __init__(self, conjecturedata: ConjectureData | None, /, *, random: Random) -> None:
        super().__init__(conjecturedata)
        self.random = random

    def draw_boolean(self, p: float = 0.5) -> bool:
        return self.random.random() < p

    def draw_integer(self, min_value: int | None = None, max_value: int | None = None, **_: Any) -> int:
        low = min(max_value or 0, 0) - _UNBOUNDED_SPAN if min_value is None else min_value
        high = max(low, 0) + _UNBOUNDED_SPAN if max_value is None else max_value
        if _WIDE_RANGE < high - low < _SEED_RANGE and self.draw_boolean(_ENDPOINT_SHARE / 4):
            return self.random.choice((low, high))
        return self.random.randint(low, high)

    def draw_float(self, *, min_value: float = -math.inf, max_value: float = math.inf, **_: Any) -> float:
        low = min_value if min_value > -1e300 else min(max_value, 0) - _UNBOUNDED_SPAN
        high = max_value if max_value < 1e300 else max(low, 0) + _UNBOUNDED_SPAN
        if self.draw_boolean(_ENDPOINT_SHARE):
            return self.random.choice((low, high))
        if low > 0 and high > _UNBOUNDED_SPAN * low and self.draw_boolean():  # an epsilon wants every magnitude
            return min(max(high * 10 ** -self.random.uniform(0, min(math.log10(high / low), 12)), low), high)
        return min(max(self.random.uniform(low, high), low), high)

    def draw_string(self, intervals: Any, *, min_size: int = 0, max_size: int = 8) -> str:
        length = self.random.randint(min_size, min(max_size, min_size + 8)) if len(intervals) else 0
        return "".join(chr(intervals[self.random.randrange(len(intervals))]) for _ in range(length))

    def draw_bytes(self, min_size: int = 0, max_size: int = 8) -> bytes:
        return self.random.randbytes(self.random.randint(min_size, min(max_size, min_size + 8)))


class _SimplestChoices(_SeededChoices):
    def draw_boolean(self, p: float = 0.5) -> bool:
        return p >= 1

    def draw_integer(self, min_value: int | None = None, max_value: int | None = None, **_: Any) -> int:
        low = 0 if min_value is None else max(min_value, 0)
        return low if max_value is None else min(low, max_value)

    def draw_float(self, *, min_value: float = -math.inf, max_value: float = math.inf, **_: Any) -> float:
        return min(max(0.0, min_value), max_value)


@cache
def _positions(count: int) -> SearchStrategy[int]:
    return integers(0, count - 1)


def pick(draw: Draw, options: Sequence[Value]) -> Value:
    """As `sampled_from`, without the cost of building a strategy for every example."""
    return options[draw(_positions(len(options))) if len(options) > 1 else 0]


def draw_seeded(build: Callable[[Draw], Value], seed: object) -> Value:
    """What `build` makes with a seed's draws; with the seed None, with those that Hypothesis would shrink to."""
    random = Random(str(seed))
    choices = _SimplestChoices if seed is None else _SeededChoices
    for _ in range(_TRIES):
        data = ConjectureData(random=random, provider=choices, provider_kw={"random": random})
        try:
            with BuildContext(data, wrapped_test=draw_seeded):
                return build(data.draw)
        except (StopTest, UnsatisfiedAssumption):
            continue
    raise Undrawable
