"""The activation functions from PyTorch's own."""

import torch
from torch import Tensor
from torch.nn import functional

from opcase_kernels.common import torch_kernel, torch_working


# On a CPU, PyTorch's gelu of infinity is NaN.
@torch_kernel("gelu", unsupported=["non-finite"])
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


@torch_kernel("silu")
def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


@torch_kernel("swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    # In float16, silu(gate) can underflow where the product does not.
    return (functional.silu(torch_working(gate)) * up).to(gate.dtype)


@torch_kernel("gelu_backward")
def gelu_backward(x: Tensor, dy: Tensor, *, approximate: str) -> Tensor:
    dx: Tensor = torch.ops.aten.gelu_backward(dy, x, approximate=approximate)
    return dx


@torch_kernel("silu_backward")
def silu_backward(x: Tensor, dy: Tensor) -> Tensor:
    dx: Tensor = torch.ops.aten.silu_backward(dy, x)
    return dx
