"""The backend `loops`: correct kernels that add one term at a time, as a first C version does.

They compute in float32, or in float64 for float64 tensors. NumPy only runs independent outputs
side by side.
"""

import itertools

import numpy as np

import opcase


def loops(op, **declaration):
    return opcase.kernel(op, "loops", **declaration)


def working(x):
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)


def running_sums(x):
    """Along the last axis. Unlike `sum`, which is pairwise, `accumulate` goes in order."""
    return np.add.accumulate(x, axis=-1)


def total(x):
    return running_sums(x)[..., -1:]


@loops("matmul")
@np.errstate(all="ignore")
def matmul(a, b, c):
    left, right = working(a), working(b)
    d = left[..., :0] @ right[..., :0, :]
    for k in range(a.shape[-1]):
        d += left[..., k, None] * right[..., None, k, :]
    return d.astype(a.dtype)


FLOATS = {"T": ["float32", "float16", "bfloat16", "float64"]}


@loops(
    "reduce",
    dtypes=FLOATS,
    params={"mode": ["REDUCE_TENSOR_ADD"]},
    where="axis >= 0 and prod(dims) > 0",
)
@np.errstate(all="ignore")
def reduce(x, *, axis, spec):
    return total(np.moveaxis(working(x), axis, -1)).astype(x.dtype).reshape(spec["y"].shape)


@loops("cumsum", dtypes=FLOATS)
@np.errstate(all="ignore")
def cumsum(x):
    return running_sums(working(x)).astype(x.dtype)


@loops("softmax")
@np.errstate(all="ignore")
def softmax(x):
    rows = working(x)
    weights = np.exp(rows - rows.max(-1, keepdims=True, initial=-np.inf))
    return (weights * (1 / total(weights))).astype(x.dtype)


@loops("layer_norm")
@np.errstate(all="ignore")
def layer_norm(x, weight, bias, *, eps):
    rows, count = working(x), x.shape[-1]
    centred = rows - total(rows) / count
    y = centred * (1 / np.sqrt(total(centred * centred) / count + eps))
    if weight is not None:
        y *= working(weight)
    if bias is not None:
        y += working(bias)
    return y.astype(x.dtype)


@loops(
    "convolution_forward",
    layouts=["NCHW"],
    params={"group_count": [1], "pad_mode": ["PAD_EXPLICIT"]},
    where="len(pad) in (0, 4)",
)
@np.errstate(all="ignore")
def convolution(x, w, bias, *, stride, dilation, pad, spec):
    top, bottom, left, right = pad or (0, 0, 0, 0)
    (row_step, column_step), (row_gap, column_gap) = stride or (1, 1), dilation or (1, 1)
    padded = np.pad(working(x), [(0, 0), (0, 0), (top, bottom), (left, right)])
    filters, y = working(w), np.zeros(spec["y"].shape, padded.dtype)
    rows, columns = y.shape[2:]
    for c, r, s in itertools.product(*map(range, w.shape[1:])):
        plane = padded[:, c, r * row_gap :: row_step, s * column_gap :: column_step]
        y += plane[:, None, :rows, :columns] * filters[:, c, r, s, None, None]
    if bias is not None:
        y += working(bias)[:, None, None]
    return y.astype(x.dtype)


def diagonals(px, py):
    """The points (s, t) of each anti-diagonal, which depend on the one before alone."""
    S, T = px.shape[1], py.shape[2]
    for level in range(S + T + 1):
        s = np.arange(max(level - T, 0), min(level, S) + 1)
        yield s, level - s


WHOLE_LATTICE = "modified == 0 and not opt_boundary.present"


@loops("mutual_information_forward", where=WHOLE_LATTICE)
@np.errstate(all="ignore")
def forward(px, py, opt_boundary, p):
    p[:, 0, 0] = 0
    for s, t in itertools.islice(diagonals(px, py), 1, None):
        above, beside = np.full((2, len(p), len(s)), -np.inf, p.dtype)
        i, j = s[s > 0] - 1, t[s > 0]
        above[:, s > 0] = p[:, i, j] + px[:, i, j]
        i, j = s[t > 0], t[t > 0] - 1
        beside[:, t > 0] = p[:, i, j] + py[:, i, j]
        high, low = np.maximum(above, beside), np.minimum(above, beside)
        p[:, s, t] = np.where(np.isinf(high), high, high + np.log1p(np.exp(low - high)))
    return p, p[:, -1, -1].copy()


def weight(exponent):
    power = np.exp(exponent)
    return np.where(np.isfinite(power), power, 0)


@loops("mutual_information_backward", where=WHOLE_LATTICE)
@np.errstate(all="ignore")
def backward(px, py, opt_boundary, p, ans_grad, *, overwrite_ans_grad):
    p = np.maximum(p, -1e30)
    px_grad = weight(p[:, :-1] + px - p[:, 1:])
    py_grad = weight(p[:, :, :-1] + py - p[:, :, 1:])
    grad = np.zeros_like(p)
    grad[:, -1, -1] = ans_grad
    for s, t in reversed(list(diagonals(px, py))):
        i, j = s[s < px.shape[1]], t[s < px.shape[1]]
        px_grad[:, i, j] *= grad[:, i + 1, j]
        grad[:, i, j] += px_grad[:, i, j]
        i, j = s[t < py.shape[2]], t[t < py.shape[2]]
        py_grad[:, i, j] *= grad[:, i, j + 1]
        grad[:, i, j] += py_grad[:, i, j]
    if overwrite_ans_grad:
        ans_grad[...] = grad[:, 0, 0]
    return ans_grad, px_grad, py_grad
