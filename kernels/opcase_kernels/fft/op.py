"""The signature and reference of the discrete Fourier transform."""

import math

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Shape, present

_COMPLEX = {"float32": "complex64", "float16": "complex32", "float64": "complex128"}
_DTYPES = [*_COMPLEX.values(), *_COMPLEX]


def _lengths(dims: Shape, rank: int, Y: str) -> Shape:
    """The transform that uses the whole input."""
    lengths = dims[-rank:]
    if Y in _COMPLEX:
        lengths = (*lengths[:-1], *(2 * bins - 2 for bins in lengths[-1:]))
    return tuple(max(length, 1) for length in lengths)


def _halved(n: Shape, is_half: bool) -> Shape:
    return (*n[:-1], n[-1] // 2 + 1) if is_half else n


def _check(dims: Shape, rank: int, n: Shape, X: str, Y: str) -> None:
    if _COMPLEX.get(X, X) != _COMPLEX.get(Y, Y) or (X in _COMPLEX and Y in _COMPLEX):
        raise opcase.NotSupported(f"there is no transform from dtype {X} to {Y}")
    if _COMPLEX.get(X, X) == "complex32" and n[-1].bit_count() != 1:
        raise opcase.NotSupported(f"in float16 the last n must be a power of two, not {n[-1]}")
    most = _halved(n, Y in _COMPLEX)[-1]
    if rank == 2 and dims[-1] > most:
        raise opcase.BadParam(f"rank 2 cannot cut the last axis of x from {dims[-1]} to {most}")


def _cut_off(dims: Shape, n: Shape, Y: str) -> Array:
    unread = np.ones(dims, bool)
    used = dims[: -len(n)] + _halved(n, Y in _COMPLEX)
    unread[tuple(map(slice, used))] = False
    return unread


def _work(dims: Shape, rank: int, n: Shape, X: str, Y: str) -> int:
    """The customary count: 5 n log2(n) for a complex transform, half of that for a real one."""
    points = math.prod(n)
    return round((5 if X == Y else 2.5) * math.prod(dims[:-rank]) * points * math.log2(points))


@opcase.op(
    inputs={"x": Tensor("X[...]", unread=_cut_off)},
    outputs={"y": "Y[*y_dims]"},
    dtypes={"X": _DTYPES, "Y": _DTYPES},
    derived={"y_dims": lambda dims, rank, n, X: dims[:-rank] + _halved(n, X in _COMPLEX)},
    defaults={"Y": lambda X: _COMPLEX.get(X, X), "dims": (3, 8), "n": _lengths},
    where=[
        "rank in (1, 2)",
        "len(n) == rank",
        "min(n) > 0",
        "len(dims) in (rank, rank + 1)",
        "direction in (0, 1)",
    ],
    check=_check,
    work=_work,
)
def fft(x: Array, *, n: Shape, direction: int, scale_factor: float, spec: opcase.Spec) -> Array:
    """y[k] = scale_factor Σ x[j] exp(∓2πi j·k / n) over the last `rank` axes; there is no 1/n.

    One batch axis may come first. Each axis is first cut or zero-padded to its n.
    The dtypes choose the transform. Complex to complex: the sign is - for `direction` 0, else +.
    Real to complex: the sign is -, and y keeps the first n/2 + 1 bins of the last axis.
    Complex to real: the sign is +, and x has those bins, extended by conjugate symmetry.
    Rank 2 refuses to cut the last axis; float16 needs the last n to be a power of two.
    """
    axes = tuple(range(-len(n), 0))
    # NumPy's own padding does not take an empty axis.
    x = np.pad(
        x, [(0, int(axis >= x.ndim - len(n) and dim == 0)) for axis, dim in enumerate(x.shape)]
    )
    if not np.iscomplexobj(x):
        y: Array = np.fft.rfftn(x, n, axes)
    elif present(spec, "y").dtype in _COMPLEX:
        y = np.fft.irfftn(x, n, axes, norm="forward")
    else:
        y = np.fft.ifftn(x, n, axes, norm="forward") if direction else np.fft.fftn(x, n, axes)
    return scale_factor * y
