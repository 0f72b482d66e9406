"""AdamW in PyTorch. Its optimiser has no ready-made biases, bfloat16 copy or rollback."""

import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel


@torch_kernel("adam_w")
@torch_kernel("adam_w_light")
def adam_w(
    param: Tensor,
    h: Tensor,
    momentum: Tensor,
    velocity: Tensor,
    grad: Tensor,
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if need_remove_nan:
        bias1, bias2 = (float(1 - beta ** h.double()) for beta in (beta1, beta2))
    g = grad.to(param.dtype) / scale
    m = torch.add(momentum * beta1, g, alpha=1 - beta1)
    v = torch.addcmul(velocity * beta2, g, g, value=1 - beta2)
    denominator = torch.sqrt(v / bias2) + epsilon
    p = torch.addcdiv(param * (1 - lr * weight_decay), m / bias1, denominator, value=-lr)
    if not need_remove_nan:
        return param.copy_(p), h.copy_(p), momentum.copy_(m), velocity.copy_(v)
    taken = p.isfinite() | m.isfinite() | v.isfinite()
    for old, new in ((param, p), (momentum, m), (velocity, v)):
        old.copy_(torch.where(taken, new, old))
    return param, h.add_(1).clamp_(max=torch.finfo(h.dtype).max), momentum, velocity
