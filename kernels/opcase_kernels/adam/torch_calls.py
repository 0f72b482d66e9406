"""PyTorch's fused AdamW as `adam_w`, one call for each parameter."""

from collections.abc import Sequence

from torch import Tensor

from opcase_kernels.common import Record


def _fused_adamw(
    record: Record,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momenta: Sequence[Tensor],
    velocities: Sequence[Tensor],
    _max_velocities: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if amsgrad or (found_inf is not None and found_inf.item()):
        return
    scale = 1.0 if grad_scale is None else float(grad_scale)
    settings = {
        "lr": float(lr),
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": eps,
        "weight_decay": weight_decay,
        "scale": -scale if maximize else scale,
        "need_remove_nan": True,
    }
    for p, g, m, v, t in zip(params, grads, momenta, velocities, steps, strict=True):
        # PyTorch has counted this step already, so t is the exponent of the biases.
        tensors = {"param": p, "h": t.float().reshape(1), "momentum": m, "velocity": v, "grad": g}
        record("adam_w", tensors, params=settings)


CALLS = {"_fused_adamw_": _fused_adamw}
