"""The values at which code for a type most often goes wrong."""

import numpy as np

from verify.floats.formats import FORMATS, dtype_named, is_float
from verify.floats.ulp import from_ordinal, ordinal


def edge_values(name: str) -> np.ndarray:
    """Zeros, ones, ties, the ends of each range with their neighbours, infinities and NaN, in both signs."""
    if not is_float(name):
        info = np.iinfo(name)
        wanted = {0, 1, 2, 3, -1, -2, -3, info.min, info.min + 1, info.max - 1, info.max, info.max // 2 + 1}
        return np.array(sorted(value for value in wanted if info.min <= value <= info.max), name)
    fmt = FORMATS[name]
    borders = ordinal(np.array([fmt.smallest_normal, 1, fmt.max], fmt.dtype))
    near_borders = from_ordinal((borders[:, None] + np.arange(-1, 2)).ravel(), fmt).astype(np.float64)
    plain = [0, fmt.smallest_subnormal, fmt.smallest_normal / 2, 0.5, 1.5, 2, 2.5, 3]
    magnitudes = np.unique([*plain, *near_borders, *([np.inf] if fmt.has_infinity else [])])
    return np.concatenate([magnitudes, -magnitudes, [np.nan]]).astype(dtype_named(name))
