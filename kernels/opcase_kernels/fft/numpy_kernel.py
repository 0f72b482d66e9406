"""The Fourier transform in NumPy, without `numpy.fft`."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.fft.transform import transform

_COMPLEX32 = np.dtype([("real", np.float16), ("imag", np.float16)])


@opcase.kernel("fft", "numpy", guards=True)
def fft(x: Array, *, spec: opcase.Spec, **params: Any) -> Array:
    opcase.validate("fft", spec, **params)
    n, dtype = params["n"], present(spec, "y").dtype
    from_real, to_real = x.dtype.kind == "f", dtype.startswith("float")
    sign = 1 if to_real or (params["direction"] and not from_real) else -1
    bins = n[-1] // 2 + 1
    with np.errstate(all="ignore"):
        y = _resized(x, (*n[:-1], bins if to_real else n[-1]))
        if len(n) == 2:
            y = transform(y.swapaxes(-1, -2), sign).swapaxes(-1, -2)
        y = transform(_mirrored(y, n[-1]) if to_real else y, sign)
        y = y.real if to_real else y[..., : bins if from_real else None]
        return _stored(y * params["scale_factor"], dtype)


def _resized(x: Array, lengths: Shape) -> Array:
    """A complex copy of x, its last axes cut or padded with zeros."""
    is_double = x.dtype in (np.float64, np.complex128)
    resized = np.zeros(
        x.shape[: -len(lengths)] + lengths, np.complex128 if is_double else np.complex64
    )
    shared = tuple(map(slice, np.minimum(x.shape, resized.shape)))
    if x.dtype == _COMPLEX32:
        resized[shared].real, resized[shared].imag = x["real"][shared], x["imag"][shared]
    else:
        resized[shared] = x[shared]
    return resized


def _mirrored(half: Array, n: int) -> Array:
    """The whole spectrum of a real signal of length n."""
    whole = np.concatenate([half, half[..., (n - 1) // 2 : 0 : -1].conj()], axis=-1)
    whole.imag[..., [0] if n % 2 else [0, n // 2]] = 0
    return whole


def _stored(y: Array, dtype: str) -> Array:
    if dtype != "complex32":
        return y.astype(dtype, copy=False)
    pairs = np.empty(y.shape, _COMPLEX32)
    pairs["real"], pairs["imag"] = y.real, y.imag
    return pairs
