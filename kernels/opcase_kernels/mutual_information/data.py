"""Valid inputs for cases that leave them open."""

import math

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape
from opcase_kernels.mutual_information.lattice import Lattice


def ragged_boxes(rng: opcase.Rng, B: int, S: int, T: int, modified: int) -> Array:
    """Boxes that lose up to a third at each side, and hold a path. One of several loses nothing."""
    sizes = np.array([S, T])
    most = (sizes + 2) // 3
    begin = rng.integers(0, most + 1, (B, 2))
    end = np.maximum(begin, sizes - rng.integers(0, most + 1, (B, 2)))
    if B > 1:
        whole = rng.integers(0, B)
        begin[whole], end[whole] = 0, sizes
    if modified:
        # Every symbol takes a frame, so a box that is taller than it is wide has no path.
        height, width = (end - begin).T
        fitting = rng.integers(width // 2, width + 1, B)
        end[:, 0] = begin[:, 0] + np.where(height > width, fitting, height)
    return np.hstack([begin, end])


def forward_p(rng: opcase.Rng, px: Array, py: Array, opt_boundary: Array | None) -> Array:
    """The forward pass's p, with junk outside the box as in a buffer that was never cleared."""
    lattice = Lattice(px, py, opt_boundary)
    with np.errstate(all="ignore"):
        p = lattice.path_sums(px, py, portable_log_add)
    return np.where(lattice.box, p, rng.uniform(-1, 1, p.shape))


def away_from_zero(rng: opcase.Rng, shape: Shape) -> Array:
    return np.asarray(rng.uniform(0.5, 2, shape) * (2 * rng.integers(0, 2, shape) - 1))


_LN2 = 0.6931471805599453
_EXP_SERIES = [1 / math.factorial(k) for k in range(13, -1, -1)]
_ATANH_SERIES = [1 / k for k in range(33, 0, -2)]


def portable_log_add(a: Array, b: Array) -> Array:
    """np.logaddexp from correctly rounded arithmetic, so that p has the same bits everywhere."""
    gap = np.fmin(np.abs(a - b), 800)
    halvings = np.rint(gap / _LN2)
    ratio = np.ldexp(np.polyval(_EXP_SERIES, halvings * _LN2 - gap), -halvings.astype(np.int32))
    z = ratio / (2 + ratio)  # log(1 + ratio) is 2 atanh(z)
    return np.asarray(np.maximum(a, b) + 2 * z * np.polyval(_ATANH_SERIES, z * z))
