"""The reference's recursions, one anti-diagonal at a time over the whole batch."""

from collections.abc import Callable, Iterator

import numpy as np

import opcase
from opcase_kernels.common import Array

# The backward pass raises p to this, so that -inf minus -inf never arises.
LOWEST_P = -1e30


class Lattice:
    """The points (s, t) of every item, and masks of those that its boundary row selects.

    An x edge leads from (s, t) to (s + 1, t + modified), and a y edge to (s, t + 1).
    """

    def __init__(self, px: Array, py: Array, boundary: Array | None) -> None:
        (B, S, _), T = px.shape, py.shape[2]
        self.S, self.T, self.modified = S, T, T + 1 - px.shape[2]
        self.rows = np.tile([0, 0, S, T], (B, 1)) if boundary is None else boundary
        s0, t0, s1, t1 = self.rows.T[:, :, None, None]
        s, t = np.ogrid[: S + 1, : T + 1]
        # The box of an inverted row is empty.
        self.box: Array = (s0 <= s) & (s <= s1) & (t0 <= t) & (t <= t1)
        self.first: Array = self.box & (s == s0) & (t == t0)
        self.last: Array = self.box & (s == s1) & (t == t1)
        self.x_edges: Array = np.logical_and(*self.x_ends(self.box))
        self.y_edges: Array = np.logical_and(*self.y_ends(self.box))

    def check_range(self) -> None:
        S, T = self.S, self.T
        for b in np.flatnonzero(((self.rows < 0) | (self.rows > [S, T, S, T])).any(axis=1)):
            raise opcase.BadParam(
                f"opt_boundary[{b}] is {self.rows[b].tolist()}, out of range for S={S}, T={T}"
            )

    def x_ends(self, points: Array) -> tuple[Array, Array]:
        """The values at the tail and at the head of each x edge."""
        return points[:, :-1, : self.T + 1 - self.modified], points[:, 1:, self.modified :]

    def y_ends(self, points: Array) -> tuple[Array, Array]:
        return points[:, :, :-1], points[:, :, 1:]

    def path_sums(
        self, px: Array, py: Array, log_add: Callable[[Array, Array], Array] = np.logaddexp
    ) -> Array:
        """p: the log of the sum of exp(a path's edges) over the paths from the first point."""
        x = self._framed(px, self.x_edges, -np.inf)
        y = self._framed(py, self.y_edges, -np.inf)
        p = np.full_like(x, -np.inf)
        counted = self._framed(~self.first, self.box, False)
        p[self._framed(self.first, self.box, False)] = 0
        for here, by_x, by_y in self._diagonals(+1):
            total = log_add(p[by_x] + x[by_x], p[by_y] + y[by_y])
            np.copyto(p[here], total, where=counted[here])
        return self._unframed(p)

    def shares(self, px: Array, py: Array, p: Array) -> tuple[Array, Array]:
        """For each x and y edge, the part of the sum at its head that comes through it."""
        p = np.maximum(p, p.dtype.type(LOWEST_P))

        def share(edge: Array, tail: Array, head: Array) -> Array:
            return np.asarray(np.nan_to_num(np.exp(tail + edge - head), nan=0, posinf=0))

        return share(px, *self.x_ends(p)), share(py, *self.y_ends(p))

    def flow(self, x_share: Array, y_share: Array, sources: Array) -> Array:
        """The gradient at each point: its own source, and what the edges hand back to it."""
        x = self._framed(x_share, self.x_edges, 0)
        y = self._framed(y_share, self.y_edges, 0)
        grad = self._framed(sources, self.box, 0)
        counted = self._framed(~self.last, self.box, False)
        for here, by_x, by_y in self._diagonals(-1):
            total = x[here] * grad[by_x] + y[here] * grad[by_y]
            np.add(grad[here], total, out=grad[here], where=counted[here])
        return self._unframed(grad)

    def _framed(self, values: Array, keep: Array, fill: float) -> Array:
        """[point, item], the points row by row in a frame of `fill`. A diagonal is then a slice."""
        B, rows, columns = keep.shape
        framed = np.full((self.S + 3, self.T + 3, B), fill, values.dtype)
        np.copyto(framed[1 : rows + 1, 1 : columns + 1].transpose(2, 0, 1), values, where=keep)
        return framed.reshape((self.S + 3) * (self.T + 3), B)

    def _unframed(self, framed: Array) -> Array:
        return framed.reshape(self.S + 3, self.T + 3, len(self.rows))[1:-1, 1:-1].transpose(2, 0, 1)

    def _diagonals(self, direction: int) -> Iterator[tuple[slice, slice, slice]]:
        """Each anti-diagonal, and its neighbours by x and by y edges, which came earlier."""
        width = self.T + 3
        x_step, y_step = direction * (width + self.modified), direction
        for k in range(self.S + self.T + 1)[::direction]:
            top, bottom = max(0, k - self.T), min(k, self.S)
            start, stop = (top + 1) * width + k - top + 1, (bottom + 1) * width + k - bottom + 2
            yield (
                slice(start, stop, width - 1),
                slice(start - x_step, stop - x_step, width - 1),
                slice(start - y_step, stop - y_step, width - 1),
            )


def at(points: Array, point: Array) -> Array:
    """Each item's value at the one point that a mask selects, or 0 where it selects none."""
    return np.asarray(np.where(point, points, 0).sum(axis=(1, 2)))
