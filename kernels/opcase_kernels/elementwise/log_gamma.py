"""ln |Γ(x)| in the precision of x. NumPy has no such function."""

import math

import numpy as np

from opcase_kernels.common import Array

_STIRLING_FROM = 12
# B(2k) / (2k (2k - 1)), for the Bernoulli numbers B.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _zeta_minus_one(k: int, n: int = 200) -> float:
    """Sums the first terms, and the rest by the Euler-Maclaurin formula."""
    rest = n / (k - 1) + 1 / 2 + k / (12 * n) - k * (k + 1) * (k + 2) / (720 * n**3)
    return math.fsum([*(i**-k for i in range(2, n)), rest * n**-k])


# The Taylor series of ln Γ(2 + z) / z, enough for float64 at |z| <= 1/2.
_TAYLOR = (1 - np.euler_gamma, *((-1) ** k * _zeta_minus_one(k) / k for k in range(2, 28)))


def log_gamma(x: Array) -> Array:
    size = np.abs(x)
    positive = np.where(size < _STIRLING_FROM, _from_taylor(size), _from_stirling(size))
    # Γ(x) Γ(-x) = -π / (x sin πx). The exact offset from an integer keeps the sine accurate.
    offset = np.abs(x - np.rint(x))
    reflected = -(np.log(offset) + np.log(np.sinc(offset)) + np.log(size) + positive)
    at_pole = (x <= 0) & (offset == 0)
    return np.where(at_pole | np.isinf(x), np.inf, np.where(x < 0, reflected, positive))


def _from_taylor(x: Array) -> Array:
    """Steps from the nearest integer to 2 by Γ(x + 1) = x Γ(x), so that nothing cancels."""
    nearest = np.rint(x)
    z = x - nearest
    above = np.ones_like(x)
    for step in range(2, _STIRLING_FROM):
        above = np.where(step < nearest, above * (z + step), above)
    below = np.where(nearest < 2, np.log1p(z), 0) + np.where(nearest < 1, np.log(z), 0)
    return np.asarray(z * _horner(_TAYLOR, z) + np.log(above) - below)


def _from_stirling(x: Array) -> Array:
    series = _horner(_STIRLING, 1 / (x * x)) / x
    return np.asarray((x - 0.5) * (np.log(x) - 1) + (math.log(math.tau) - 1) / 2 + series)


def _horner(coefficients: tuple[float, ...], z: Array) -> Array:
    total = np.zeros_like(z)
    for coefficient in reversed(coefficients):
        total *= z
        total += coefficient
    return total
