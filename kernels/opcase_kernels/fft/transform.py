"""A Fourier transform of any length, in the precision of its input."""

import math

import numpy as np

from opcase_kernels.common import Array

# Up to this length, a product with the DFT matrix is the quickest way.
_DIRECT = 64


def transform(x: Array, sign: int) -> Array:
    """Σ x[j] exp(sign 2πi j k / n) along the last axis of a complex array."""
    n = x.shape[-1]
    if n <= _DIRECT:
        return (x.reshape(-1, n) @ _twiddles(n, n, n, sign, x)).reshape(x.shape)
    rows = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    return _bluestein(x, sign) if rows == 1 else _cooley_tukey(x, rows, sign)


def _cooley_tukey(x: Array, rows: int, sign: int) -> Array:
    """Folds the axis into a matrix, and transforms its columns and then its rows."""
    n = x.shape[-1]
    columns = n // rows
    folded = transform(x.reshape(-1, rows, columns).swapaxes(1, 2), sign)
    folded *= _twiddles(columns, rows, n, sign, x)
    return transform(folded.swapaxes(1, 2), sign).swapaxes(1, 2).reshape(x.shape)


def _bluestein(x: Array, sign: int) -> Array:
    """A prime length, as a convolution with a chirp: 2 j k = j² + k² - (k - j)²."""
    n = x.shape[-1]
    size = 1 << (2 * n - 2).bit_length()
    chirp = _roots(np.arange(n, dtype=np.int64) ** 2, 2 * n, sign, x)
    taps = np.zeros(size, x.dtype)
    taps[:n], taps[:-n:-1] = chirp.conj(), chirp[1:].conj()
    padded = np.zeros((*x.shape[:-1], size), x.dtype)
    padded[..., :n] = x * chirp
    product = transform(padded, -1) * (transform(taps, -1) / size)
    return np.asarray(transform(product, 1)[..., :n] * chirp)


def _twiddles(rows: int, columns: int, n: int, sign: int, like: Array) -> Array:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), n, sign, like)


def _roots(powers: Array, n: int, sign: int, like: Array) -> Array:
    # Reduced as integers, since a large angle would carry a large error.
    centred = (powers + n // 2) % n - n // 2
    return np.asarray(np.exp(sign * 2j * np.pi / n * centred), like.dtype)
