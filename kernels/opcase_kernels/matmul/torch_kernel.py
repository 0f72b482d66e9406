from torch import Tensor

from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("matmul")
def matmul(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    is_trans_a: bool,
    is_trans_b: bool,
    alpha: float,
    beta: float,
) -> Tensor:
    a, b = a.mT if is_trans_a else a, b.mT if is_trans_b else b
    addend = c if beta != 0 else None
    if addend is None and alpha == 1:
        return a @ b
    # A 16-bit product would be rounded, and might overflow, before it is scaled.
    d = (torch_working(a) @ torch_working(b)).mul_(alpha)
    return (d if addend is None else d.add_(addend, alpha=beta)).to(a.dtype)
