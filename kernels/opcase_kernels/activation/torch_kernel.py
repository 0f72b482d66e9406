"""The activation functions from PyTorch's own."""

import torch
from torch import Tensor
from torch.nn import functional

from opcase_kernels.common import torch_kernel


@torch_kernel("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


@torch_kernel("silu")
def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


@torch_kernel("swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    # In float16, silu(gate) can underflow where the product does not.
    wide = torch.promote_types(gate.dtype, torch.float32)
    return (functional.silu(gate.to(wide)) * up).to(gate.dtype)
