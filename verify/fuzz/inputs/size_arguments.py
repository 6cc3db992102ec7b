"""Integer arguments that repeat what a call's tensors say, such as a width or the longest sequence."""

import math
import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from verify.fuzz.inputs.asking import Asker, Shapes, is_length
from verify.fuzz.inputs.sequences import COUNTS, INDEX_DTYPES, LARGEST, STARTS, STEP, SUM, measured
from verify.fuzz.model.call import leaves
from verify.fuzz.model.signature import ANY_RANK, names_in

_RATIO = re.compile(r"group_(num|size)|kv_group|ratio|_per_|rep(eat)?s?$", re.IGNORECASE)
_NO_SIZE = re.compile(r"block|chunk|tile|warps|stages|seed|^(dims?|axis|axes)\b", re.IGNORECASE)


def integers_of(asker: Asker) -> dict[str, int]:
    """The integer arguments that may be sizes."""
    given = leaves(asker.domain.blanks, asker.domain.positional)
    skipped = {*asker.held, *asker.contract.params, asker.contract.random}
    return {name: x for name, x in given.items() if type(x) is int and x > 1 and name not in skipped}


def may_be_a_size(asker: Asker, name: str, value: int) -> bool:
    """A ratio of two sizes, such as of query heads to key heads, equals a third only by chance."""
    sizes = {size for x in asker.tensors.values() for size in x.shape if size > 1}
    return not _NO_SIZE.search(name) and not (_RATIO.search(name) and any(size * value in sizes for size in sizes))


def derived_integers(asker: Asker, shapes: Shapes) -> dict[str, str]:
    """Those that count a tensor's elements or rows, or give the longest or the sum of some lengths."""
    known, strided = {}, any("stride" in name.lower() for name in integers_of(asker))
    for name, x in reversed(asker.tensors.items()):
        parts = [slice(None), slice(-1), *(slice(at, None) for at in range(1, x.dim() * strided))]
        for axes, shape in ((shapes.axes[name][part], x.shape[part]) for part in parts):
            if len(axes) > 1 and all(ANY_RANK not in axis for axis in axes):
                whole = "*".join(axis if axis.isalnum() else f"({axis})" for axis in axes)
                known[math.prod(shape)] = whole
    sizes = {size for x in asker.tensors.values() for size in x.shape}
    known = {value: size for value, size in known.items() if value >= 16 and value not in sizes}
    integers = {name: value for name, value in integers_of(asker).items() if not _NO_SIZE.search(name)}
    found = {name: known[value] for name, value in integers.items() if value in known and "group" not in name}
    halves = {
        size // 2: f"{axis}//2" if axis.isalnum() else f"({axis})//2"
        for name, x in asker.tensors.items()
        for axis, size in zip(shapes.axes[name][::-1], x.shape[::-1], strict=False)
        if names_in(axis) and ANY_RANK not in axis and size % 2 == 0 and size // 2 not in sizes
    }
    found |= {name: halves[value] for name, value in integers.items() if "half" in name.lower() and value in halves}
    for name, value in integers.items():
        if fitting := sorted(_measures(asker, name, value, is_a_size=value in sizes)):
            found[name] = fitting[0][-1]
    return found


def _measures(asker: Asker, name: str, value: int, is_a_size: bool) -> Iterator[tuple[int, float, str]]:
    """What the integer may say of a vector of lengths, after how ill its value and its name fit that."""
    for other, x in asker.tensors.items():
        cut = asker.cuts.get(other)
        if other in asker.held or x.dtype not in INDEX_DTYPES or x.dim() != 1 or (cut and cut.way == STARTS):
            continue
        measure, unlike = STEP if cut and cut.way != COUNTS else LARGEST, -SequenceMatcher(a=name, b=other).ratio()
        spare = value - measured(measure, x)
        is_bound = cut or (not is_a_size and is_length(name) and is_length(other))
        if "max" in name.lower() and (spare >= 0 if is_bound else not spare and not is_a_size):
            yield spare, unlike, f"{measure} of {other}"
        elif measure == LARGEST and not is_a_size and len(x) > 1 and value == measured(SUM, x) >= 16:
            yield 0, unlike, f"{SUM} of {other}"
