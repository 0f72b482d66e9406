"""A backward kernel whose author changed opt_boundary from int64 to int32.

Its arithmetic is right. It declares no limits, so refusing a valid case is a failure.
"""

import numpy as np

import opcase


@opcase.kernel("mutual_information_backward", backend="int32_only")
def backward(px, py, opt_boundary, p, ans_grad, *, overwrite_ans_grad):
    if opt_boundary is not None and opt_boundary.dtype != np.int32:
        raise opcase.NotSupported(f"opt_boundary must be int32, but is {opt_boundary.dtype}")

    (B, S, width), T = px.shape, py.shape[2]
    modified = T + 1 - width
    boxes = [(0, 0, S, T)] * B if opt_boundary is None else opt_boundary.tolist()
    p = np.maximum(p, p.dtype.type(-1e30))
    x_weight = finite_exp(p[:, :-1, :width] + px - p[:, 1:, modified:])
    y_weight = finite_exp(p[:, :, :-1] + py - p[:, :, 1:])
    px_grad, py_grad = np.zeros_like(px), np.zeros_like(py)
    for b, (s0, t0, s1, t1) in enumerate(boxes):
        if s0 > s1 or t0 > t1:
            continue
        grad = np.zeros_like(p[b])
        grad[s1, t1] = ans_grad[b]
        for s in range(s1, s0 - 1, -1):
            for t in range(t1, t0 - 1, -1):
                if s < s1 and t + modified <= t1:
                    px_grad[b, s, t] = x_weight[b, s, t] * grad[s + 1, t + modified]
                    grad[s, t] += px_grad[b, s, t]
                if t < t1:
                    py_grad[b, s, t] = y_weight[b, s, t] * grad[s, t + 1]
                    grad[s, t] += py_grad[b, s, t]
        if overwrite_ans_grad:
            ans_grad[b] = grad[s0, t0]
    return ans_grad, px_grad, py_grad


def finite_exp(x):
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.exp(x), nan=0, posinf=0)
