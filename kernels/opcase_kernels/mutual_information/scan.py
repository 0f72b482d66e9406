"""Both recursions a row at a time, each row solved by a parallel prefix scan.

Along a row, p[t] = logaddexp(entering[t], p[t - 1] + py[t - 1]) is a linear recurrence in the log
semiring, and the gradient obeys one in ordinary arithmetic. Doubling takes log2(T) steps.
"""

import numpy as np

from opcase_kernels.common import Array

# How far a scanned gradient may be from the sum of its edges' gradients.
_ROUNDINGS = 128


def forward(px: Array, py: Array, p: Array) -> None:
    """Fill p. The arrays are one item's, cropped to its box."""
    shift = p.shape[1] - px.shape[1]
    for s in range(len(p)):
        entering = np.full(p.shape[1], -np.inf, p.dtype)
        if s:
            entering[shift:] = p[s - 1, : px.shape[1]] + px[s - 1]
        else:
            entering[0] = 0
        row = _scan(entering, py[s], np.logaddexp, np.add)
        p[s] = _chain(entering, py[s], np.logaddexp, np.add) if np.isnan(row).any() else row


def backward(px: Array, py: Array, p: Array, seed: Array, px_grad: Array, py_grad: Array) -> Array:
    """Fill the gradients of one cropped item, and return that of its first point."""
    width = px.shape[1]
    shift = p.shape[1] - width
    p = np.maximum(p, p.dtype.type(-1e30))
    x_weights = _finite_exp(p[:-1, :width] + px - p[1:, shift:])
    y_weights = _finite_exp(p[:, :-1] + py - p[:, 1:])
    leaving = np.zeros(p.shape[1], p.dtype)
    leaving[-1] = seed
    for s in reversed(range(len(p))):
        row = _scan(leaving[::-1], y_weights[s, ::-1], np.add, np.multiply)[::-1]
        if not _solves(row, leaving, y_weights[s]):
            row = _chain(leaving[::-1], y_weights[s, ::-1], np.add, np.multiply)[::-1]
        py_grad[s] = y_weights[s] * row[1:]
        if s:
            leaving[-1] = 0
            px_grad[s - 1] = leaving[:width] = x_weights[s - 1] * row[shift:]
    return row[0, ...]


def _finite_exp(exponents: Array) -> Array:
    weights = np.exp(exponents)
    return np.where(np.isfinite(weights), weights, 0)


def _solves(row: Array, leaving: Array, weights: Array) -> bool:
    """A scan multiplies weights together, and may overflow or underflow where no gradient does."""
    info = np.finfo(row.dtype)
    errors = np.abs(leaving[:-1] + weights * row[1:] - row[:-1])
    allowed = _ROUNDINGS * info.eps * (np.abs(row[:-1]) + info.tiny)
    return bool(np.isfinite(row).all() and (errors <= allowed).all())


def _scan(terms: Array, links: Array, plus: np.ufunc, times: np.ufunc) -> Array:
    """x[t] = terms[t] plus (links[t - 1] times x[t - 1])."""
    x, reach = terms.copy(), 1
    while reach < len(x):
        plus(x[reach:], times(links, x[:-reach]), out=x[reach:])
        links = times(links[:-reach], links[reach:])
        reach *= 2
    return x


def _chain(terms: Array, links: Array, plus: np.ufunc, times: np.ufunc) -> Array:
    """The same in order, for rows where the range of the numbers makes the grouping matter."""
    x = terms.copy()
    for t, link in enumerate(links):
        x[t + 1] = plus(x[t + 1], times(link, x[t]))
    return x
