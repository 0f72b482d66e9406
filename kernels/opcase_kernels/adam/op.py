"""The signature and reference of one AdamW step."""

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Outputs, Shape

_LAST_STEP = float(np.finfo(np.float32).max)


def _step_count(rng: opcase.Rng, shape: Shape, need_remove_nan: bool) -> Array:
    return rng.integers(1, 10, shape).astype(float) if need_remove_nan else rng.uniform(shape=shape)


def copy_is_rounded_to_nearest(out: Outputs, need_remove_nan: bool) -> tuple[Array, Array, Array]:
    """The bound on h alone would let a kernel truncate."""
    param = out["param"]
    if need_remove_nan:
        return np.zeros(0), np.zeros(0), np.zeros(0)
    normal = (np.abs(param) > 2.0**-126) & (np.abs(param) < 2.0**127)
    # Half a unit in the last place, and room for rounding float64 by way of float32.
    allowed = np.ldexp(1 + 2.0**-15, np.frexp(param)[1] - 9)
    return np.where(normal, out["h"], 0), np.where(normal, param, 0), allowed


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
    bias1: float | Array,
    bias2: float | Array,
    epsilon: float,
    weight_decay: float,
    scale: float,
    need_remove_nan: bool,
) -> tuple[Array, Array, Array, Array]:
    """One step of AdamW, in place. adam_w and adam_w_light differ only in name.

    With g = grad / scale: m = beta1 m + (1 - beta1) g, v = beta2 v + (1 - beta2) g², and
    param = param (1 - lr weight_decay) - lr (m / bias1) / (√(v / bias2) + epsilon).
    grad is bfloat16, and h receives the new param, rounded to the nearest bfloat16.
    With `need_remove_nan`, grad has param's dtype and h is the step count t: each bias is
    1 - beta^t, then t grows by 1. An element whose new param, m and v are all non-finite keeps
    its old ones. `use_nesterov` has no effect.
    """
    if need_remove_nan:
        bias1, bias2 = 1 - beta1 ** h[0], 1 - beta2 ** h[0]
    g = grad / scale
    m = beta1 * momentum + (1 - beta1) * g
    v = beta2 * velocity + (1 - beta2) * g * g
    p = param * (1 - lr * weight_decay) - lr * (m / bias1) / (np.sqrt(v / bias2) + epsilon)
    if not need_remove_nan:
        return p, p.copy(), m, v
    taken = np.isfinite(p) | np.isfinite(m) | np.isfinite(v)
    p, m, v = np.where(taken, (p, m, v), (param, momentum, velocity))
    return p, np.minimum(h + 1, _LAST_STEP), m, v


for _name in ("adam_w", "adam_w_light"):
    opcase.op(
        name=_name,
        message="adamw_param",
        inputs={
            "param": "F[...]",
            "h": Tensor(
                "H[*h_dims]",
                data=_step_count,
                unread=lambda h_dims, need_remove_nan: np.full(h_dims, not need_remove_nan),
            ),
            "momentum": "F[...]",
            "velocity": Tensor("F[...]", data=lambda rng, shape: rng.uniform(0, 1, shape)),
            "grad": Tensor("G[...]", special=[0, np.inf, np.nan]),
        },
        outputs={"param": "F[...]", "h": "H[*h_dims]", "momentum": "F[...]", "velocity": "F[...]"},
        dtypes={"F": ["float32", "float64"]},
        derived={
            "H": lambda need_remove_nan: "float32" if need_remove_nan else "bfloat16",
            "G": lambda need_remove_nan, F: F if need_remove_nan else "bfloat16",
            "h_dims": lambda need_remove_nan, dims: (1,) if need_remove_nan else dims,
        },
        where=["0 <= beta1 <= 1", "0 <= beta2 <= 1", "epsilon > 0"],
        invariants=[copy_is_rounded_to_nearest],
        hints=["use_nesterov"],
        opt_in=["need_remove_nan"],
        work="16 * prod(dims)",
    )(adam_w)
