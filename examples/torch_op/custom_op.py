import torch

import opcase


@torch.library.custom_op("example::scaled_norm", mutates_args=())
def scaled_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + eps)
    return (wide * scale * weight).to(x.dtype)


@opcase.kernel("scaled_norm", backend="custom_op", framework="torch")
def through_the_dispatcher(x, weight, *, eps):
    return torch.ops.example.scaled_norm(x, weight, eps)
