"""AdamW in NumPy."""

import numpy as np

from opcase_kernels.common import Array, numpy_kernel

_STATE = ("param", "h", "momentum", "velocity")


@numpy_kernel("adam_w", *_STATE)
@numpy_kernel("adam_w_light", *_STATE)
def adam_w(
    param: Array,
    h: Array,
    momentum: Array,
    velocity: Array,
    grad: Array,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    bias1: float,
    bias2: float,
    epsilon: float,
    weight_decay: float,
    scale: float,
    need_remove_nan: bool,
) -> tuple[Array, Array, Array, Array]:
    if need_remove_nan:
        bias1, bias2 = (float(1 - np.power(beta, float(h[0]))) for beta in (beta1, beta2))
    g = grad.astype(param.dtype) / scale
    m = momentum * beta1 + g * (1 - beta1)
    v = velocity * beta2 + np.square(g) * (1 - beta2)
    update = m / bias1 / (np.sqrt(v / bias2) + epsilon)
    p = param * (1 - lr * weight_decay) - update * lr
    taken = np.isfinite(p) | np.isfinite(m) | np.isfinite(v) if need_remove_nan else True
    for old, new in ((param, p), (momentum, m), (velocity, v)):
        np.copyto(old, new, where=taken)
    h = np.minimum(h + 1, np.finfo(np.float32).max) if need_remove_nan else param
    return param, h, momentum, velocity
