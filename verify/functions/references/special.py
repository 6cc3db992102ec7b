"""The error function's family and the gamma functions."""

from typing import Any

import mpmath as mp
import numpy as np

from verify.functions.references.reference import WIDE, Reference
from verify.functions.references.wide import PI, libm, two_product

_erf, _erfc = libm("erfl"), libm("erfcl")


def _erf_slope(x: np.ndarray) -> np.ndarray:
    return 2 / np.sqrt(PI) * np.exp(-x * x)


def _erfcx(x: np.ndarray) -> np.ndarray:
    square, lost = two_product(x, x)
    near = np.exp(square) * (1 + np.nan_to_num(lost)) * _erfc(x)
    series = np.ones_like(x)
    for odd in range(17, 0, -2):
        series = 1 - odd * series / (2 * square)
    return np.select([x > 50, x < -50], [series / (x * np.sqrt(PI)), WIDE(np.inf)], near)


def _normcdf(x: np.ndarray) -> np.ndarray:
    """The tail magnifies the rounding of x/√2 a thousandfold, so that rounding is measured and undone."""
    scaled = -x / np.sqrt(WIDE(2))
    (x2, x2_lost), (scaled2, scaled2_lost) = two_product(x, x), two_product(scaled, scaled)
    missing = ((x2 / 2 - scaled2) + (x2_lost / 2 - scaled2_lost)) / (2 * scaled)
    return (_erfc(scaled) - _erf_slope(scaled) * np.nan_to_num(missing)) / 2


def _erfcinv_guess(tail: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri_exp  # slow to import, and few functions need it

    return -ndtri_exp(np.log(tail / 2).astype(np.float64)).astype(WIDE) / np.sqrt(WIDE(2))


def _invert_erf(area: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """The y >= 0 with erf(y) = area and erfc(y) = tail, by Newton's method on whichever of the two is smaller."""
    from scipy.special import erfinv

    y = np.where(tail == 0, WIDE(np.inf), WIDE(np.nan))
    inner, outer = np.flatnonzero(area <= 0.5), np.flatnonzero((area > 0.5) & (tail > 0))
    guess = erfinv(area[inner].astype(np.float64)).astype(WIDE)
    y[inner] = guess - (_erf(guess) - area[inner]) / _erf_slope(guess)
    guess = _erfcinv_guess(tail[outer])
    y[outer] = guess + (_erfc(guess) - tail[outer]) / _erf_slope(guess)
    return y


def _erfinv(x: np.ndarray) -> np.ndarray:
    return np.copysign(_invert_erf(np.abs(x), 1 - np.abs(x)), x)


def _erfcinv(x: np.ndarray) -> np.ndarray:
    return np.copysign(_invert_erf(np.abs(1 - x), np.minimum(x, 2 - x)), 1 - x)


def _exact_erfcinv(x: Any) -> Any:
    if x > 2**-20:
        return mp.erfinv(mp.fsub(1, x, exact=True))
    guess = mp.sqrt(-mp.log(x) - mp.log(-mp.pi * mp.log(x)) / 2)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / x), (guess, guess * 1.001))


def _exact_erfc(x: Any) -> Any:
    return mp.erfc(x) if x < 1e6 else _exact_erfcx(x) * mp.exp(-mp.fmul(x, x, exact=True))


def _exact_erfcx(x: Any) -> Any:
    square = mp.fmul(x, x, exact=True)
    # mpmath's erfc overflows a Python float on huge arguments; the confluent function is the same thing there.
    return mp.exp(square) * mp.erfc(x) if x < 1e6 else mp.hyperu(0.5, 0.5, square) / mp.sqrt(mp.pi)


SPECIAL = {
    "erf": Reference(_erf, mp.erf, "libdevice.erf(x)", "erf"),
    "erfc": Reference(_erfc, _exact_erfc, "libdevice.erfc(x)", "erfc"),
    "erfcx": Reference(_erfcx, _exact_erfcx, "libdevice.erfcx(x)", "special.erfcx"),
    "erfinv": Reference(_erfinv, mp.erfinv, "libdevice.erfinv(x)", "erfinv"),
    "erfcinv": Reference(_erfcinv, _exact_erfcinv, "libdevice.erfcinv(x)", signed_zeros=False),
    "normcdf": Reference(_normcdf, lambda x: _exact_erfc(-x / mp.sqrt(2)) / 2, "libdevice.normcdf(x)", "special.ndtr"),
    "normcdfinv": Reference(
        lambda x: -np.sqrt(WIDE(2)) * _erfcinv(2 * x),
        lambda x: -mp.sqrt(2) * _exact_erfcinv(2 * x),
        "libdevice.normcdfinv(x)",
        "special.ndtri",
        signed_zeros=False,
    ),
    "tgamma": Reference(libm("tgammal"), mp.gamma, "libdevice.tgamma(x)"),
    "lgamma": Reference(libm("lgammal"), lambda x: mp.loggamma(x).real, "libdevice.lgamma(x)", "lgamma"),
}
