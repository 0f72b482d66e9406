"""The rotary embedding in NumPy, as a product of complex numbers."""

import numpy as np

import opcase
from opcase_kernels.common import Array, numpy_kernel


def _complex(real: Array, imag: Array) -> Array:
    number = np.empty(real.shape, np.result_type(real.dtype, np.complex64))
    number.real, number.imag = real, imag
    return number


@numpy_kernel("rotary_embedding", "y")
def rotary_embedding(
    x: Array, cos: Array, sin: Array, positions: Array | None, *, interleaved: bool
) -> Array:
    rows, pairs = cos.shape
    if positions is None:
        turn = _complex(cos[: x.shape[2]], sin[: x.shape[2]])
    elif positions.size and not 0 <= positions.min() <= positions.max() < rows:
        raise opcase.BadParam(f"positions must be in [0, {rows})")
    else:
        turn = _complex(cos[positions], sin[positions])[:, None]
    y = x.copy()
    turned = y[..., : 2 * pairs]
    real, imag = (turned[..., ::2], turned[..., 1::2]) if interleaved else np.split(turned, 2, -1)
    product = _complex(real, imag) * turn
    real[...], imag[...] = product.real, product.imag
    return y
